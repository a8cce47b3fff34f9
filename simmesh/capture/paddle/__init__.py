"""What `simmesh record` puts into a Paddle process. Only such a process imports this."""
