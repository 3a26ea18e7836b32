"""Names for values whose class depends on the backend, or on a user's spaces."""

from typing import Any

# A tensor of the active backend. Where code serves the host too, it may be a NumPy array.
Tensor = Any
# A value in the shape of a space or of a model's outputs: one array or tensor, or dicts and tuples of them.
Nest = Any
# What `train_step` takes, and what it returns.
Batch = dict[str, Nest]
Logs = dict[str, Tensor]
