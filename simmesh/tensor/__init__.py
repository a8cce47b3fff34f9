"""Tensors on meshes: reshard, ops, autograd and sub-meshes."""

from simmesh.tensor.tensor import Tensor

__all__ = ["Tensor"]
