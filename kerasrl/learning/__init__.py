"""From stored steps to calls of `train_step`: the clock, batches, optimizers and compilation."""
