"""Learning-rate schedules."""

from __future__ import annotations

import math
from dataclasses import dataclass, field


class LRScheduler:
    """The base of the schedules. A subclass writes `get_lr`, the rate after `last_epoch` steps.

    As in Paddle, call `step()` after each optimizer step. `sm.verify` does so itself.
    """

    last_epoch = 0

    def get_lr(self) -> float:
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def step(self) -> None:
        self.last_epoch += 1

    def __call__(self) -> float:
        return self.get_lr()


def current(rate: float | LRScheduler) -> float:
    return float(rate.get_lr() if isinstance(rate, LRScheduler) else rate)


@dataclass
class LinearWarmup(LRScheduler):
    """From `start_lr` towards `end_lr` over `warmup_steps`, and then `learning_rate`.

    That is a number, or a schedule that starts when the warm-up ends. `end_lr` is its first rate
    by default.

    >>> schedule = sm.optim.LinearWarmup(sm.optim.CosineAnnealingDecay(1.0, T_max=2), 2)
    >>> for _ in range(5):
    ...     print(round(schedule.get_lr(), 6), end=" ")
    ...     schedule.step()
    0.0 0.5 1.0 0.5 0.0...
    """

    learning_rate: float | LRScheduler
    warmup_steps: int
    start_lr: float = 0.0
    end_lr: float | None = None
    last_epoch: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.warmup_steps < 0:
            raise ValueError(f"warmup_steps is {self.warmup_steps}, but must be 0 or more")

    def get_lr(self) -> float:
        if isinstance(self.learning_rate, LRScheduler):
            self.learning_rate.last_epoch = max(self.last_epoch - self.warmup_steps, 0)
        if self.last_epoch >= self.warmup_steps:
            return current(self.learning_rate)
        end = current(self.learning_rate) if self.end_lr is None else self.end_lr
        return self.start_lr + (end - self.start_lr) * self.last_epoch / self.warmup_steps


@dataclass
class CosineAnnealingDecay(LRScheduler):
    """Half a cosine wave, from `learning_rate` down to `eta_min` in `T_max` steps.

    After that it rises again, as in Paddle and PyTorch.
    """

    learning_rate: float
    T_max: int
    eta_min: float = 0.0
    last_epoch: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if not self.T_max > 0:
            raise ValueError(f"T_max is {self.T_max}, but must be a number of steps above 0")

    def get_lr(self) -> float:
        height = (1 + math.cos(math.pi * self.last_epoch / self.T_max)) / 2
        return self.eta_min + (self.learning_rate - self.eta_min) * height
