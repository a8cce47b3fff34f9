"""Tensors on meshes: reshard, ops, autograd, sub-meshes and local_map."""

from simmesh.tensor.tensor import Tensor

__all__ = ["Tensor"]
