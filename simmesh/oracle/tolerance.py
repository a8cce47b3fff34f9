"""How much error is rounding. docs/tolerances.md gives the reasons and the measurements."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from simmesh.oracle.files.stored import Array, Shape, headers
from simmesh.oracle.measure import Errors, Yardstick
from simmesh.oracle.precision import Precision, is_exact, lowest, precision_of

_GRADIENT = re.compile(r"(^|[\W_])(w?grad(ient)?s?|clipped|exp_avg|moment1)($|[\W_\d])", re.I)
_GIVEN = re.compile(
    r"(^|[\W_])(w|b|x|y|weight|bias|params?|inputs?|batch|data|labels?|targets?|mask)\d*($|[\W_])",
    re.I,
)

# What a few ReLUs that switched sides can do to a gradient: (whole tensor, worst row).
_KINK_LIMITS = 0.2, 0.75


def is_gradient(name: str) -> bool:
    return bool(_GRADIENT.search(name))


@dataclass(frozen=True)
class Limits:
    whole: float
    row: float

    def allow(self, errors: Errors) -> bool:
        return errors.whole <= self.whole and errors.worst <= self.row

    def tightest(self, errors: Errors) -> tuple[float, float]:
        """(error, limit) of the test that has the least room."""
        if errors.worst * self.whole > errors.whole * self.row:
            return errors.worst, self.row
        return errors.whole, self.whole


@dataclass
class Context:
    """What one step of a run tells about each of its tensors.

    Compare a step's tensors in execution order with one Context: it learns how much rounding
    those that passed already carry.

    precision: the lowest that the run computes in. A tensor's own dtype counts too.
    tolerance: a relative error to allow in place of the derived limits.
    references: all the step's reference tensors, read only when one fails. The gradients among
        them (named `grad.*`) set the noise floor, and `addend_repeated` looks for its addend here.
    reference_precision: the reference run's, if that is higher than `precision`.
    """

    precision: DTypeLike | None = None
    tolerance: float | None = None
    references: Mapping[str, Array] = field(default_factory=dict)
    reference_precision: DTypeLike | None = None
    # A few values of each reference that was tried as an addend, so that it is read only once.
    glimpses: dict[tuple[str, Shape], Array] = field(default_factory=dict, init=False, repr=False)
    _forward: float | None = field(default=None, init=False)  # None until an activation passes
    _backward: float = field(default=0.0, init=False)
    _kinks: float = field(default=0.0, init=False)  # the share of ReLUs seen to switch

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise ValueError(f"the tolerance is {self.tolerance}: give a relative error, like 1e-3")
        self.precision_for()  # refuse an unknown name now

    def precision_for(self, *dtypes: DTypeLike) -> Precision:
        floats = [dtype for dtype in dtypes if not is_exact(np.dtype(dtype))]
        known = floats if self.precision is None else [*floats, self.precision]
        return lowest(map(precision_of, known))

    def limits(self, name: str, precision: Precision, errors: Errors) -> Limits:
        """The errors that rounding can account for in this tensor."""
        if self.tolerance is not None:
            return Limits(self.tolerance, self.tolerance)
        gradient = is_gradient(name)
        unit = precision.unit * (2 if gradient else 1)
        upstream = max(self._forward or 0, self._backward if gradient else 0)
        whole = _clamp(4 * upstream, unit, 3 * unit)
        row = 2 * unit
        if errors.worst > row:
            typical = max(upstream, _median(errors.rows))
            row = _clamp(8 * typical, row, 5 * unit)
        if gradient and (kinked := self._kink_error(precision)):
            whole, row = max(whole, min(kinked, _KINK_LIMITS[0])), max(row, _KINK_LIMITS[1])
        return Limits(min(whole, 0.3), min(row, _KINK_LIMITS[1]))

    def _kink_error(self, precision: Precision) -> float:
        """A ReLU whose input rounds across zero switches a whole term of the gradient on or off.

        A forward error e switches a share of about e of them, which is an error of sqrt(e). In 16
        bits that is sure to happen, unless the forward passes agree bit for bit. In 32 bits it is
        rare, so it has to be seen.
        """
        forward = 0 if self._forward == 0 else max(self._forward or 0, precision.eps)
        return 4 * math.sqrt(max(forward if precision.coarse else 0, 4 * self._kinks))

    def learn(self, name: str, errors: Errors, size: int) -> None:
        """Take note of a tensor that passed."""
        if is_gradient(name):
            self._backward = max(self._backward, errors.whole if size > 1 else 0)
        elif size > 1 and (errors.whole or not _GIVEN.search(name)):
            self._forward = max(self._forward or 0, errors.whole)

    def learn_kinks(self, share: float) -> None:
        self._kinks = max(self._kinks, share)

    def is_noise(self, name: str, stick: Yardstick, precision: Precision, errors: Errors) -> bool:
        """Whether this error, though large for the tensor, is too small to mean anything.

        A gradient that is zero in exact arithmetic is all rounding, left by terms as large as the
        other gradients. And fp16 has few digits left below 6e-5.
        """
        floor = self.noise_floor(name, stick, precision)
        if self.tolerance == 0 or not stick.rms_error(errors) <= floor:
            return False
        # A reference of higher precision can show that there is a signal under the run's noise.
        own = (
            precision
            if self.reference_precision is None
            else precision_of(self.reference_precision)
        )
        return errors.whole < 0.5 or stick.rms <= max(
            self.noise_floor(name, stick, own), precision.tiny
        )

    def noise_floor(self, name: str, stick: Yardstick, precision: Precision) -> float:
        """An absolute error, as the RMS over the elements."""
        return max(
            2 * precision.tiny, self._gradient_floor(precision, stick) if is_gradient(name) else 0
        )

    def _gradient_floor(self, precision: Precision, stick: Yardstick) -> float:
        sizes = self._gradient_sizes
        if not sizes:
            return 0.0
        if not precision.coarse:
            return 32 * precision.eps * max(sizes)
        # With so few digits that floor would cover real gradients. Biases are what cancels most.
        if sum(n > 1 for n in stick.shape) <= 1:
            return 4 * precision.eps * max(sizes)
        return 2 * precision.eps * _median(np.array(sizes))

    @cached_property
    def _gradient_sizes(self) -> list[float]:
        """The RMS of each reference gradient. A norm is not one."""
        sizes = []
        for name, header in headers(self.references).items():
            if is_gradient(name) and math.prod(header.shape) > 1 and not is_exact(header.dtype):
                sizes.append(Yardstick(self.references[name], header.dtype, gradient=True).rms)
        return [size for size in sizes if size]


def _median(values: Array) -> float:
    return float(np.partition(values.ravel(), values.size // 2)[values.size // 2])


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
