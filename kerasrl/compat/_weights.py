"""A model's weights under any file name. Keras 3 chooses a format by the suffix, and keras-rl's scripts use `.h5f`."""

import shutil
import tempfile
from pathlib import Path

import h5py
import keras

from kerasrl.saving import files


def save(models: dict[str, keras.Model], overwrite: bool) -> None:
    """Writes each model to its path, in Keras 3's `.weights.h5` format."""
    # Asking, as Keras does, since an error at the end of a script would lose its training.
    taken = [] if overwrite else [path for path in models if files.exists(path)]
    if taken and not _agrees(f"Overwrite {' and '.join(taken)}? [y/n] "):
        return
    for path, model in models.items():
        with files.writing(path, make_parents=True) as staged:
            named = staged.with_name(staged.name + ".weights.h5")
            model.save_weights(named)
            named.rename(staged)


def load(models: dict[str, keras.Model]) -> None:
    """Reads each model from its path, in Keras 3's format or in Keras 2's HDF5."""
    for path in models:
        if not files.exists(path) and files.exists(path + ".index"):
            raise ValueError(
                f"{path} is a TensorFlow checkpoint, which Keras 3 cannot read. Where keras-rl still runs, load "
                "it and call `save_weights` with a name that ends in .h5, then load that file here."
            )
    for path, model in models.items():
        with files.reading(path) as source, tempfile.TemporaryDirectory() as folder:
            if not h5py.is_hdf5(source):
                raise ValueError(f"Expected {path} to be an HDF5 file of weights, as `save_weights` writes.")
            with h5py.File(source) as file:
                is_legacy = "layer_names" in file.attrs or "model_weights" in file
            model.load_weights(shutil.copyfile(source, Path(folder, "model.h5" if is_legacy else "model.weights.h5")))


def _agrees(question: str) -> bool:
    try:
        while (answer := input(question).strip().lower()) not in ("y", "n"):
            pass
    except (EOFError, OSError) as error:
        raise FileExistsError(f'Nobody answered "{question.strip()}". Pass `overwrite=True`.') from error
    return answer == "y"
