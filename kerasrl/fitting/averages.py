"""Stands in for Keras's `SwapEMAWeights`."""

from keras.callbacks import Callback

from kerasrl.backend import private
from kerasrl.learning.optimizer_parts import leaves


class SwapAverages(Callback):
    """Puts the averages of `use_ema` in place of the weights, and gives back exactly what it took.

    On TensorFlow, Keras swaps by adding and subtracting. The rounding would count as an edit of the networks,
    which resets their targets. It also leaves them swapped in a backup, and in a run that stops early.
    """

    def __init__(self, swap_on_epoch: bool) -> None:
        super().__init__()
        self._on_epoch, self._swapped = swap_on_epoch, False

    def swap(self, to_averages: bool) -> None:
        if to_averages == self._swapped:
            return
        self._require_averages()
        for leaf in leaves(self.model.optimizer):
            # Before its first step, the weights are their own average.
            for variable, average in private.averages(leaf) if int(leaf.iterations) else ():
                weight = variable.numpy()
                variable.assign(average.numpy())
                average.assign(weight)
        self._swapped = to_averages

    def on_train_begin(self, logs: object = None) -> None:
        self._require_averages()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.swap(self._on_epoch)

    def on_test_begin(self, logs: object = None) -> None:
        self.swap(True)

    def on_test_end(self, logs: object = None) -> None:
        self.swap(False)

    def _require_averages(self) -> None:
        if self.model.optimizer is None or not any(leaf.use_ema for leaf in leaves(self.model.optimizer)):
            raise ValueError(
                "SwapEMAWeights needs averages. Compile the agent with an optimizer that has `use_ema=True`."
            )
