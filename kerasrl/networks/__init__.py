"""Default networks, ready encoders, normalisers, and the checks of users' models."""

from kerasrl.networks.encoders import impala_resnet, nature_cnn

__all__ = ["impala_resnet", "nature_cnn"]
