"""The first thing that a search's worker runs. This file must not import Keras."""

import importlib
import os
import pickle


def start(setup: bytes) -> None:
    """Without the notes that TensorFlow prints as it loads, which each worker would write across the bar."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        trainer = importlib.import_module("kerasrl.searching.trainer")
    finally:
        os.dup2(kept, 2)
        os.close(kept)
    trainer.start(pickle.loads(setup))
