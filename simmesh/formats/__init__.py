"""Tensor files of PyTorch, Paddle, JAX and NumPy, read without those frameworks."""

from simmesh.formats.folders import read_tensors
from simmesh.formats.output import write_output
from simmesh.formats.ranks import read_ranks
from simmesh.formats.safetensors import write_safetensors
from simmesh.formats.stored import DumpError, LazyArrays, RankFiles, Stored, TensorFile

__all__ = [
    "DumpError",
    "LazyArrays",
    "RankFiles",
    "Stored",
    "TensorFile",
    "read_ranks",
    "read_tensors",
    "write_output",
    "write_safetensors",
]
