"""NumPy's functions on tensors, composed from the ops. It is imported when one is first called."""

from simmesh.tensor.numpy_api import joins, products, reductions, selection, views  # noqa: F401
from simmesh.tensor.numpy_api.elementwise import call_ufunc
from simmesh.tensor.numpy_api.protocol import call

__all__ = ["call", "call_ufunc"]
