"""Tensors on meshes: reshard, ops, autograd, sub-meshes and local_map."""

# Tensor's methods call these.
from simmesh.tensor.ops import elementwise, indexing, products, reducing, shaping  # noqa: F401
from simmesh.tensor.tensor import Tensor

__all__ = ["Tensor"]
