"""The callbacks that Keras lacks."""

from kerasrl.callbacks.record_video import RecordVideo
from kerasrl.callbacks.stop_at import StopAt
from kerasrl.callbacks.tensorboard import TensorBoard

__all__ = ["RecordVideo", "StopAt", "TensorBoard"]
