"""`fit` and `evaluate`: the loops, budgets and logs, and the adapting of Keras's callbacks."""
