"""`make bench`: simmesh beside JAX, PyTorch's LocalTensorMode and hand-written NumPy."""
