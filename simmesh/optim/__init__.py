"""Optimizers, schedules and gradient clipping."""

from simmesh.optim.clipping import ClipGradByGlobalNorm
from simmesh.optim.optimizers import SGD, AdamW
from simmesh.optim.schedules import LinearWarmup

__all__ = ["SGD", "AdamW", "ClipGradByGlobalNorm", "LinearWarmup"]
