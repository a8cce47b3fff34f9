"""The benchmark of rank programs."""
