"""Optimizers, schedules and gradient clipping."""

from simmesh.optim.clipping import ClipGradByGlobalNorm
from simmesh.optim.optimizers import SGD, AdamW, Optimizer
from simmesh.optim.schedules import CosineAnnealingDecay, LinearWarmup, LRScheduler

__all__ = [
    "SGD",
    "AdamW",
    "ClipGradByGlobalNorm",
    "CosineAnnealingDecay",
    "LRScheduler",
    "LinearWarmup",
    "Optimizer",
]
