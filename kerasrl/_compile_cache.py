"""Lets the processes of one command share what XLA compiles."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

_FLAG = "--tf_xla_persistent_cache_directory"


@contextlib.contextmanager
def sharing_compiled_programs() -> Iterator[dict[str, str]]:
    """The environment variables for those processes. A cache that the user has set up stays in use.

    The folder is private and lasts for the block, so it never meets another processor or another release.
    """
    with tempfile.TemporaryDirectory(prefix="kerasrl-compiled-", ignore_cleanup_errors=True) as folder:
        variables = {"JAX_COMPILATION_CACHE_DIR": folder, **os.environ}
        if _FLAG not in (flags := variables.get("TF_XLA_FLAGS", "")):
            variables["TF_XLA_FLAGS"] = f'{flags} {_FLAG}="{folder}"'.strip()
        yield variables
