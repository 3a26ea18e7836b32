"""Private names of the store that Keras gives a saving hook. `tests/saving/test_keras_functions.py` pins them."""

import zipfile

import h5py


def group_of(store: object) -> h5py.Group | None:
    """The `vars` group that the store stands for, or None if it is a plain dict."""
    group = getattr(store, "_h5_entry_group", None)
    return group if isinstance(group, h5py.Group) else None


def archive_of(store: object) -> zipfile.ZipFile | None:
    """The `.keras` file that the store is a member of. `load_model` copies it out first, and so gives None."""
    return getattr(store, "archive", None)
