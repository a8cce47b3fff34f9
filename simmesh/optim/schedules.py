"""Learning-rate schedules."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class LinearWarmup:
    """From `start_lr` towards `end_lr` over `warmup_steps`, and then `learning_rate`.

    As in Paddle, call `step()` after each optimizer step. `sm.verify` does so itself.
    """

    learning_rate: float
    warmup_steps: int
    start_lr: float = 0.0
    end_lr: float | None = None
    last_epoch: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        if self.warmup_steps < 0:
            raise ValueError(f"warmup_steps is {self.warmup_steps}, but must be 0 or more")

    def get_lr(self) -> float:
        if self.last_epoch >= self.warmup_steps:
            return self.learning_rate
        end = self.learning_rate if self.end_lr is None else self.end_lr
        return self.start_lr + (end - self.start_lr) * self.last_epoch / self.warmup_steps

    def step(self) -> None:
        self.last_epoch += 1
