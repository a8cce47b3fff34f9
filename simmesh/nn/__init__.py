"""Layers and losses."""

from simmesh.nn.attention import MultiHeadAttention, scaled_dot_product_attention
from simmesh.nn.basic import GELU, Dropout, Embedding, Linear, ReLU, SiLU, Tanh, TiedLinear, one_hot
from simmesh.nn.containers import LayerList, Sequential
from simmesh.nn.layer import Layer
from simmesh.nn.losses import CrossEntropyLoss, MSELoss, cross_entropy, mse_loss
from simmesh.nn.norms import LayerNorm, RMSNorm
from simmesh.nn.parameters import create_parameter
from simmesh.tensor.ops.elementwise import gelu

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "MultiHeadAttention",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Tanh",
    "TiedLinear",
    "create_parameter",
    "cross_entropy",
    "gelu",
    "mse_loss",
    "one_hot",
    "scaled_dot_product_attention",
]
