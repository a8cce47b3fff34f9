"""What `simmesh record` puts into a PyTorch process. Only such a process imports this."""
