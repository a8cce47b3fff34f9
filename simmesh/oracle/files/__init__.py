"""Tensor files of PyTorch, Paddle, JAX and NumPy, read without those frameworks."""

from simmesh.oracle.files.find import find_rank_files, read_tensors
from simmesh.oracle.files.safetensors import write_safetensors
from simmesh.oracle.files.stored import DumpError, LazyArrays, Stored, TensorFile

__all__ = [
    "DumpError",
    "LazyArrays",
    "Stored",
    "TensorFile",
    "find_rank_files",
    "read_tensors",
    "write_safetensors",
]
