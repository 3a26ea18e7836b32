"""Environments made of tensors. Of all of `envs`, only this folder loads Keras, so it is imported on use."""
