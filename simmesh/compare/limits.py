"""How much error is rounding. docs/tolerances.md has the reasons, benchmarks/rounding.py the data.

Each tensor has two limits. Within the first it matches. Beyond the second, the *reach* of
rounding, it is wrong. Between them it is undecided. In float64 they are one and the same.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from simmesh.compare.catalogue import Catalogue
from simmesh.compare.measure import Errors, Yardstick, median
from simmesh.compare.roles import GRADIENTS, WEIGHTS, role_by_name
from simmesh.formats.precision import Precision, is_exact, lowest, precision_of
from simmesh.formats.stored import Array, Role, headers

FLOAT64_LIMIT = 1e-10
FLOAT64_FLOOR = 1e-3  # of the largest gradient, which is what a smaller one is measured by
UPDATE_LIMIT = 8  # times sqrt(eps): Adam divides a gradient's rounding by the gradient
# With a twin, as multiples of its distance from the reference:
TWIN_BULK, TWIN_WHOLE, TWIN_TOKEN = 3, 32, 16
# Without one:
JUMP = 8  # how many times the error so far the next tensor may have
KINK = 4  # a share s of switched ReLUs moves a gradient by up to this times sqrt(s)
SPREAD = 12  # standard errors by which a factor must stand out
WIDEST = 0.7  # unrelated values are off by 1.4, and zeros by 1


@dataclass(frozen=True)
class Limits:
    """Relative errors to allow. With a twin, `whole` is for the bulk and `row` may vary by row."""

    whole: float
    row: float
    twin: bool = False
    rows: Array | None = None

    def allow(self, errors: Errors) -> bool:
        error, limit = self.tightest(errors)
        return error <= limit

    def tightest(self, errors: Errors) -> tuple[float, float]:
        """(error, limit) of the test that has the least room."""
        tests = [(errors.whole, self.whole), (errors.worst, self.row)]
        if self.twin and math.isfinite(errors.whole):
            tests = [(errors.bulk, self.whole), (errors.whole, self.whole * TWIN_WHOLE / TWIN_BULK)]
            if self.rows is not None:
                at = (errors.rows / self.rows).argmax()
                tests.append((float(errors.rows.flat[at]), float(self.rows.flat[at])))
        return max(tests, key=lambda test: test[0] / test[1] if test[1] else test[0] * 1e300)


@dataclass(frozen=True)
class Subject:
    """What a tensor's limits depend on, besides the run."""

    role: Role
    precision: Precision
    stick: Yardstick
    twin: Errors | None = None  # how far the twin is from the reference

    @property
    def gradient(self) -> bool:
        return self.role in GRADIENTS

    @property
    def forward(self) -> bool:
        return not self.gradient and self.role != "update"

    @property
    def vector(self) -> bool:
        return sum(n > 1 for n in self.stick.shape) <= 1

    @property
    def unit(self) -> float:
        """The flat limit. A gradient has the rounding of two passes."""
        if self.role == "update":
            return min(UPDATE_LIMIT * math.sqrt(self.precision.eps), WIDEST / 2)
        if self.precision.name == "float64":
            return FLOAT64_LIMIT
        return min(self.precision.unit * (2 if self.gradient else 1), WIDEST / 2)

    @property
    def noise(self) -> float:
        """The twin's relative error, and at least that of rounding the result once."""
        assert self.twin is not None
        least = self.precision.eps * (1 if math.prod(self.stick.shape) == 1 else 1 / 4)
        return math.hypot(self.twin.whole, least)


@dataclass
class Context:
    """What a run tells about each of its tensors.

    Compare them in execution order with one Context: it learns how much rounding they carry.

    precision: the lowest that the run computes in. A tensor's own dtype counts too.
    tolerance: a relative error to allow in place of the derived limits.
    references: all the reference tensors. They give the noise floor, and the addends to try.
    straight: both runs made the same discrete choices, so a switched ReLU excuses nothing.
    twins: the reference's tensors from a second run that differs from it only by rounding.
    roles: what each tensor is. One without a role is a gradient or an activation, by its name.
    micro_batches: how many a rank runs in a step, which is a candidate for a wrong factor.
    """

    precision: DTypeLike | None = None
    tolerance: float | None = None
    references: Mapping[str, Array] = field(default_factory=dict)
    straight: bool = False
    twins: Mapping[str, Array] = field(default_factory=dict)
    roles: Mapping[str, Role] = field(default_factory=dict)
    micro_batches: int = 1
    replicas_agree: bool = field(default=True, init=False)  # so far, bit for bit
    mismatches: int = field(default=0, init=False)
    _carried: float = field(default=0.0, init=False)  # the largest error that has passed
    _activations: int = field(default=0, init=False)
    _switched: float = field(default=0.0, init=False)  # the largest share that crossed zero
    _few_switched: float = field(default=0.0, init=False)  # the same, were it one value
    _largest: dict[Role, float] = field(default_factory=dict, init=False)
    _names: dict[Role, list[str]] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise ValueError(f"the tolerance is {self.tolerance}: give a relative error, like 1e-3")
        self.precision_for()  # refuse an unknown name now

    def precision_for(self, *floats: DTypeLike) -> Precision:
        known = floats if self.precision is None else [*floats, self.precision]
        return lowest(map(precision_of, known))

    def role_of(self, name: str) -> Role:
        return self.roles.get(name) or role_by_name(name)

    def named(self, role: Role) -> list[str]:
        """The references of this role."""
        if self._names is None:
            self._names = {}
            for name in self.references:
                self._names.setdefault(self.role_of(name), []).append(name)
        return self._names.get(role, [])

    @property
    def is_early(self) -> bool:
        """Whether a search by value is worth its time. Late mismatches follow from early ones."""
        return self.mismatches < 4

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.references)

    def limits(self, subject: Subject, errors: Errors) -> tuple[Limits, Limits]:
        """The errors that are a match, and those that rounding could reach."""
        unit = subject.unit
        if subject.stick.exact or self.tolerance is not None:
            given = 0.0 if subject.stick.exact else self.tolerance or 0.0
            return Limits(given, given), Limits(given, given)
        if subject.precision.name == "float64":
            whole = max(unit, JUMP * self._carried)  # an update's rounding reaches the next step
            return Limits(whole, JUMP**2 * whole), Limits(whole, JUMP**2 * whole)
        if subject.twin is not None:
            match = _by_twin(subject)
            kinks = self._kinks(subject, self._few_switched)
            return match, Limits(kinks, math.inf) if kinks > match.whole else match
        if subject.role in ("input", *WEIGHTS):  # copies, which no layer's rounding has reached
            return Limits(unit, 2 * unit), Limits(unit, 2 * unit)
        whole = max(subject.precision.unit, JUMP * self._upstream(subject))
        if not subject.forward:
            whole = max(whole, self._kinks(subject, self._switched))
            whole *= JUMP if subject.vector else 1  # a sum over all tokens, whose terms cancel
            whole = max(whole, JUMP * unit * (subject.role == "update"))
        whole = min(whole, WIDEST)
        row = max(2 * unit, min(whole, WIDEST / 2) if subject.forward else JUMP * whole)
        if errors.worst > row and math.isfinite(errors.whole):
            row = max(row, min(JUMP * errors.typical, WIDEST))
        match = Limits(min(unit, whole), 2 * unit if subject.role != "update" else row)
        return match, Limits(whole, row)

    def _upstream(self, subject: Subject) -> float:
        """The error so far. A tensor or two that agree bit for bit may be mere inputs."""
        return self._carried or (0.0 if self._activations > 2 else subject.unit / 4)

    def _kinks(self, subject: Subject, share: float) -> float:
        """A ReLU whose input rounds across zero switches a whole term of the gradient."""
        if self.straight or subject.forward:
            return 0.0
        seen = share if self._activations else subject.precision.eps / 4
        return min(KINK * math.sqrt(seen), WIDEST)

    def factor(self, subject: Subject, errors: Errors) -> float | None:
        """The factor between the runs, if the rows agree on one that rounding cannot make."""
        precision = subject.precision
        least = precision.eps * (1 if precision.coarse else JUMP)
        if self.tolerance is not None or precision.name == "float64" or errors.whole <= least:
            return None
        allowed = max(least, self._upstream(subject) * (1 if subject.forward else 2))
        if subject.twin is not None:
            # Most of the noise points elsewhere, and the twin's rows show how much.
            along = median(np.abs(_row_factors(subject.twin)))
            allowed = min(allowed, least + min(subject.noise, TWIN_BULK * along))
        excess = _row_factors(errors)
        if excess.size < JUMP or abs(middle := median(excess)) <= allowed:
            return None
        spread = SPREAD * median(np.abs(excess - middle)) / math.sqrt(excess.size)
        return 1 + middle if abs(middle) > allowed + spread else None

    def noise_floor(self, subject: Subject) -> float:
        """An absolute error, as the RMS over the elements, that is too small to mean anything.

        A gradient that is zero in exact arithmetic is all rounding, left by terms as large as the
        other gradients. And fp16 has few digits left below 6e-5.
        """
        precision = subject.precision
        if self.tolerance == 0 or subject.stick.exact:
            return 0.0
        if subject.forward or (subject.twin and math.prod(subject.stick.shape) > 1):
            share = 0.0
        elif subject.role == "update":
            share = subject.unit / JUMP
        elif precision.name == "float64":
            share = FLOAT64_LIMIT * FLOAT64_FLOOR
        else:
            share = precision.eps * (2 if precision.coarse else TWIN_WHOLE)
        return max(2 * precision.tiny, share and share * self._largest_of(subject.role))

    def _largest_of(self, role: Role) -> float:
        """The largest RMS among the references of this role. A norm is not one of them."""
        if role not in self._largest:
            described, sizes = headers(self.references), [0.0]
            for name in self.named(role):
                dtype = described[name].dtype
                if math.prod(described[name].shape) > 1 and not is_exact(dtype):
                    sizes.append(Yardstick(self.references[name], dtype, activation=False).rms)
            self._largest[role] = max(sizes)
        return self._largest[role]

    def learn(self, subject: Subject, errors: Errors) -> None:
        """Take note of a tensor whose error may be rounding."""
        size = math.prod(subject.stick.shape)
        self.replicas_agree &= errors.replicas_agree
        if subject.stick.exact or subject.vector or not size or self.tolerance is not None:
            return
        if subject.precision.name != "float64" or subject.role == "update":
            self._carried = max(self._carried, errors.whole)
        if subject.role == "activation":
            self._activations += 1
            self._switched = max(self._switched, errors.crossings / size)
            self._few_switched = max(self._few_switched, min(errors.crossings, 1) / size)


def _row_factors(errors: Errors) -> Array:
    """Less 1, and at least one of them."""
    excess = np.concatenate([np.zeros(0), *map(np.ravel, errors.factors)])
    finite: Array = excess[np.isfinite(excess)]
    return finite if finite.size else np.zeros(1)


def _by_twin(subject: Subject) -> Limits:
    assert subject.twin is not None
    noise, rows = subject.noise, subject.twin.rows
    if not subject.forward or subject.vector:
        return Limits(TWIN_BULK * noise, TWIN_WHOLE * noise, twin=True)
    # One wrong token must stand out, both from its own noise and from that of the others.
    tokens = TWIN_TOKEN * np.maximum(rows, max(subject.twin.typical, subject.precision.eps / 4))
    return Limits(TWIN_BULK * noise, median(tokens), twin=True, rows=tokens)
