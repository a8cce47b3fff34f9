"""The generators that a test may draw from without seeding them. All processes need the same."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from simmesh.tensor.random import forked, go_on_from


def get_states() -> tuple[Any, ...]:
    return forked(), random.getstate(), np.random.get_state()  # noqa: NPY002


def set_states(states: tuple[Any, ...]) -> None:
    go_on_from(states[0])
    random.setstate(states[1])
    np.random.set_state(states[2])  # noqa: NPY002
