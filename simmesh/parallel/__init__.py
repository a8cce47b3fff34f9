"""Parallel plans, sharded optimizers, pipeline stages and data sharding."""
