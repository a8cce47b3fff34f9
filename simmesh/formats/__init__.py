"""Tensor files of PyTorch, Paddle, JAX and NumPy, read without those frameworks."""

from simmesh.formats.find import find_rank_files, read_tensors
from simmesh.formats.safetensors import write_safetensors
from simmesh.formats.stored import DumpError, LazyArrays, Stored, TensorFile

__all__ = [
    "DumpError",
    "LazyArrays",
    "Stored",
    "TensorFile",
    "find_rank_files",
    "read_tensors",
    "write_safetensors",
]
