"""The callbacks that Keras lacks."""

from kerasrl.callbacks.stop_at import StopAt

__all__ = ["StopAt"]
