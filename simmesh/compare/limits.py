"""How much error is rounding. docs/tolerances.md gives the reasons and the measurements."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import DTypeLike

from simmesh.compare.measure import Errors, Yardstick
from simmesh.formats.precision import Precision, is_exact, lowest, precision_of
from simmesh.formats.stored import Array, Shape, headers

_GRADIENT = re.compile(r"(^|[\W_])(w?grad(ient)?s?|clipped|exp_avg|moment1)($|[\W_\d])", re.I)
_GIVEN = re.compile(
    r"(^|[\W_])(w|b|x|y|weight|bias|params?|inputs?|batch|data|labels?|targets?|mask)\d*($|[\W_])",
    re.I,
)
_KEY_BIAS = re.compile(r"(^|[\W_])(w?k|keys?)([\W_]?(proj|linear))?[\W_]b(ias)?$", re.I)


@lru_cache(maxsize=4096)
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


_KINKED = Limits(0.2, 0.9)  # what a few switched ReLUs can do to a gradient
_WIDEST = Limits(0.3, 0.9)  # so that a halved tensor or a lost row fails in any precision


@dataclass(frozen=True)
class Subject:
    """What a tensor's limits depend on, besides the run."""

    name: str
    shape: Shape
    precision: Precision

    @property
    def gradient(self) -> bool:
        return is_gradient(self.name)

    @property
    def vector(self) -> bool:
        return sum(n > 1 for n in self.shape) <= 1

    @property
    def unit(self) -> float:
        """A gradient has the rounding of two passes."""
        return self.precision.unit * (2 if self.gradient else 1)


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
    straight: the gradients passed through no kink, so a switched ReLU excuses nothing.
    """

    precision: DTypeLike | None = None
    tolerance: float | None = None
    references: Mapping[str, Array] = field(default_factory=dict)
    reference_precision: DTypeLike | None = None
    straight: bool = False
    # A few values of each reference that was tried as an addend, so that it is read only once.
    glimpses: dict[tuple[str, Shape], Array] = field(default_factory=dict, init=False, repr=False)
    _forward: float | None = field(default=None, init=False)  # None until an activation passes
    _backward: float = field(default=0.0, init=False)
    _switched: float = field(default=0.0, init=False)  # the share of ReLUs seen to switch

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise ValueError(f"the tolerance is {self.tolerance}: give a relative error, like 1e-3")
        self.precision_for()  # refuse an unknown name now

    def precision_for(self, *dtypes: DTypeLike) -> Precision:
        floats = [dtype for dtype in dtypes if not is_exact(np.dtype(dtype))]
        known = floats if self.precision is None else [*floats, self.precision]
        return lowest(map(precision_of, known))

    def limits(self, subject: Subject, errors: Errors, kinked: bool = False) -> Limits:
        """The errors that rounding can account for. `kinked`: even if ReLUs have switched."""
        if self.tolerance is not None:
            return Limits(self.tolerance, self.tolerance)
        unit, precision = subject.unit, subject.precision
        upstream = max(self._forward or 0, self._backward if subject.gradient else 0)
        # Trained models have outliers that amplify rounding. In 32 bits there is room for them.
        room = 1 if precision.coarse else 4
        whole, row = _clamp(4 * room * upstream, unit, 3 * room * unit), 2 * unit
        if errors.worst > row or not precision.coarse:
            typical = max(upstream, _median(errors.rows) if errors.worst > row else 0)
            row = _clamp(8 * room * typical, row, 5 * room * unit)
        if subject.gradient and subject.vector and not precision.coarse:
            row *= room  # its rows are single elements, whose errors have a long tail
        if subject.gradient:
            share = self._switched
            if self.relus_can_switch(precision):
                whole = max(whole, 1.25 * math.sqrt(precision.eps))
                # A vector is too short to show whether its error sits in a few units.
                if kinked or share or subject.vector:
                    share = max(share, self._forward or 0, precision.eps)
            if share:
                whole, row = max(whole, min(4 * math.sqrt(share), _KINKED.whole)), _KINKED.row
        return Limits(min(whole, _WIDEST.whole), min(row, _WIDEST.row))

    def relus_can_switch(self, precision: Precision) -> bool:
        """A ReLU whose input rounds across zero switches a whole term of the gradient on or off.

        A forward error e switches a share of about e of them, which is an error of sqrt(e). In 16
        bits that is common, unless the forward passes agree bit for bit. In 32 bits it is rare.
        """
        return precision.coarse and self._forward != 0

    def learn(self, subject: Subject, errors: Errors, switched: float = 0.0) -> None:
        """Take note of a tensor that passed, and of the share of ReLUs that it shows switched."""
        self.allow_switched_relus(switched)
        if subject.gradient:
            self._backward = max(self._backward, 0 if subject.vector else errors.whole)
        elif errors.whole and math.prod(subject.shape) > 1:
            self._forward = max(self._forward or 0, errors.whole)
        elif math.prod(subject.shape) >= 32 and not _GIVEN.search(subject.name):
            self._forward = self._forward or 0.0  # computed, and equal by more than chance

    def allow_switched_relus(self, share: float) -> None:
        if not self.straight:
            self._switched = max(self._switched, 4 * share)  # other layers have more, unseen

    @property
    def is_lenient(self) -> bool:
        """Whether switched ReLUs have widened limits that are otherwise tight."""
        return self._switched > 0 and not self.precision_for().coarse

    def is_noise(self, subject: Subject, stick: Yardstick, errors: Errors) -> bool:
        """Whether this error, though large for the tensor, is too small to mean anything.

        A gradient that is zero in exact arithmetic is all rounding, left by terms as large as the
        other gradients. And fp16 has few digits left below 6e-5.
        """
        precision, size = subject.precision, stick.rms_error(errors)
        if self.tolerance == 0 or not size <= self.noise_floor(subject):
            return False
        # Noise is everywhere. Where most rows agree, there is a signal, and the others are wrong.
        patchy = _median(errors.rows) < min(precision.unit, errors.worst / 20)
        if patchy and precision.coarse and size > 2 * precision.tiny:
            return False
        # A reference of higher precision can show that there is a signal under the run's noise.
        if self.reference_precision is not None:
            subject = replace(subject, precision=precision_of(self.reference_precision))
        return errors.whole < 0.5 or stick.rms <= max(self.noise_floor(subject), precision.tiny)

    def noise_floor(self, subject: Subject) -> float:
        """An absolute error, as the RMS over the elements."""
        eps, underflow = subject.precision.eps, 2 * subject.precision.tiny
        sizes = self._gradient_sizes if subject.gradient else []
        if not sizes or not subject.precision.coarse:
            scale = max(sizes, default=0)
            # Where every gradient is below the loss's last digits, none of them can give a scale.
            if subject.gradient and not subject.precision.coarse and scale < 8 * eps * self._loss:
                scale = self._loss
            return max(underflow, 32 * eps * scale)
        # With so few digits, a floor from the largest gradient would cover real ones. It is kept
        # for the key bias, which softmax cancels, and for dumps that are mostly noise.
        typical = _median(np.array(sizes))
        cancels = _KEY_BIAS.search(subject.name) or typical < eps * max(sizes) / 2
        return max(underflow, 4 * eps * (max(sizes) if cancels else typical))

    @cached_property
    def _loss(self) -> float:
        loss = self.references.get("loss")
        return float(abs(loss.item())) if loss is not None and loss.size == 1 else 0.0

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
