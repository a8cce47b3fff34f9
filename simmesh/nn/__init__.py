"""Layers and losses."""

from simmesh.nn.basic import Dropout, Embedding, Linear, ReLU, RMSNorm, SiLU, Tanh, TiedLinear
from simmesh.nn.containers import LayerList, Sequential
from simmesh.nn.layer import Layer
from simmesh.nn.losses import cross_entropy, mse_loss

__all__ = [
    "Dropout",
    "Embedding",
    "Layer",
    "LayerList",
    "Linear",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Tanh",
    "TiedLinear",
    "cross_entropy",
    "mse_loss",
]
