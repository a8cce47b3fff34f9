"""Putting pairs of tensors to the comparison engine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from simmesh.comm.reductions import is_float
from simmesh.compare.verdict import Context, Finding, compare
from simmesh.formats.precision import Precision, precision_of
from simmesh.formats.stored import Role
from simmesh.layout import Placements, ProcessMesh, R
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.training.distances import distance, gap, is_identical, largest, underflows
from simmesh.training.looking import on_mesh, seen, whole
from simmesh.training.pairs import Pair
from simmesh.training.updates import change, changes_by_rank

Twin = Mapping[str, DistArray]  # the tensors of a twin, by the pairs' names

_TIGHT_UPDATE = 32  # times eps in float32. Both optimizers get the same bits, so little differs
_USELESS = 0.5  # a limit so wide that a tensor of half the size would pass
_REACH = 16  # an error up to so many times the noise may be noise
_NOISE = "Too small or too noisy to tell from rounding."


def tight_limit(dtype: np.dtype, role: Role = "activation") -> float | None:
    """The relative error that passes with no more ado. None leaves it to the engine.

    In 16 bits the engine's would hide real bugs, so there it is one rounding.
    """
    if not is_float(dtype) or dtype.itemsize > 4:
        return None
    precision = precision_of(dtype)
    if precision.coarse:
        return precision.eps
    return _TIGHT_UPDATE * precision.eps if role == "update" else None


class Judge:
    """Compares one group of pairs, in order. Every process gets the same findings."""

    def __init__(self, pairs: Sequence[Pair], mesh: ProcessMesh, may_turn: bool = False) -> None:
        """`may_turn`: the parallel run's activations may have their first two axes swapped."""
        pairs = [p._replace(parallel=p.parallel and on_mesh(p.parallel, mesh)) for p in pairs]
        copies = iter(seen([value for pair in pairs for value in pair.values]))
        self.pairs = [
            p._replace(
                parallel=p.parallel and next(copies),
                reference=next(copies),
                before=p.before and next(copies),
            )
            for p in pairs
        ]
        self._mesh, self._may_turn = mesh, may_turn
        self._roles = {pair.name: pair.role for pair in pairs}
        self._references = _Compared({pair.name: pair for pair in self.pairs})
        self._tight_contexts: dict[tuple[np.dtype, float | None], Context] = {}
        self._tight = {pair.name: _exact(pair) for pair in self.pairs if is_identical(pair)}
        self._identical = set(self._tight)
        self._twins: dict[str, Pair] = {}  # each with the farthest twin in the reference's place
        self._noise: dict[str, float] = {}  # that twin's largest distance in any element
        self.drowned: dict[str, float] = {}  # the noise of the tensors that are nothing else

    def tight_findings(self, drowned: Mapping[str, float] = {}) -> list[Finding] | None:
        """None if a tensor misses the tight limit. `drowned` is from an earlier step's judge."""
        findings = []
        for pair in self.pairs:
            is_noise = pair.name in drowned and gap(pair) <= _REACH * drowned[pair.name]
            found = _undecided(pair) if is_noise else self._tightly(pair)
            if not _is_settled(found):
                return None
            findings.append(found)
        return findings

    def findings(self, precision: Precision, twins: Iterable[Twin]) -> list[Finding]:
        """By the noise that the first twin shows. The others are asked where a tensor fails."""
        twins = iter(twins)
        self._add(next(twins, {}))
        context = Context(
            precision.name,
            references=self._references,
            twins=_Compared(self._twins),
            roles=self._roles,
            straight=True,
        )
        findings, failed = [], False
        for pair in self.pairs:
            found = self._by_noise(context, pair)
            while not (found.ok or failed) and gap(pair) < math.inf and (twin := next(twins, {})):
                self._add(twin)
                found = self._by_noise(context, pair)
                if gap(pair) > _REACH**2 * self._noise.get(pair.name, 0):
                    break
            # A rearranged output may yet be excused, so what follows it still needs its twins.
            failed |= not found.ok and not (self._may_turn and pair.role == "activation")
            findings.append(found)
        return findings

    def _add(self, twin: Twin) -> None:
        values = dict(zip(twin, seen(list(twin.values())), strict=True))
        for pair in self.pairs:
            if (value := values.get(pair.name)) and value.shape == pair.reference.shape:
                noise = distance(whole(value), whole(pair.reference))
                if self._noise.get(pair.name, -1) < noise < math.inf:
                    self._twins[pair.name] = pair._replace(reference=value)
                    self._noise[pair.name] = noise

    def _by_noise(self, context: Context, pair: Pair) -> Finding:
        tight, noise = self._tight.get(pair.name), self._noise.get(pair.name, 0.0)
        if tight and _is_settled(tight):
            return tight
        could_be_noise = noise and not pair.before and gap(pair) <= _REACH * noise
        if could_be_noise and noise >= _USELESS * largest(whole(pair.reference)):
            self.drowned[pair.name] = noise
            return _undecided(pair)
        found = self._by(context, pair)
        if found.matches and found.tolerance < _USELESS:
            return found
        if _is_settled(tight := self._tightly(pair)):
            return tight
        # The engine has one limit for float64, which a model that amplifies rounding may miss.
        is_excused = could_be_noise and context.precision == "float64"
        return _undecided(pair) if found.ok or is_excused else found

    def _tightly(self, pair: Pair) -> Finding:
        if pair.name not in self._tight:
            found = _undecided(pair) if underflows(pair) else self._by(self._context(pair), pair)
            self._tight[pair.name] = found
        return self._tight[pair.name]

    def _context(self, pair: Pair) -> Context:
        """Without the other references, the engine takes no small tensor for noise unmeasured."""
        dtype = pair.reference.dtype
        limit = tight_limit(dtype, pair.role)
        if (dtype, limit) not in self._tight_contexts:
            self._tight_contexts[dtype, limit] = Context(
                dtype if is_float(dtype) else None,
                limit,
                self._references if dtype == np.float64 else {},
                roles=self._roles,
                straight=True,
            )
        return self._tight_contexts[dtype, limit]

    def _by(self, context: Context, pair: Pair) -> Finding:
        name, parallel, reference = pair.name, pair.parallel, self._references[pair.name]
        if parallel is None:
            return compare(name, reference, {}, self._mesh, None, context)
        if (
            self._may_turn
            and pair.role.startswith("activation")
            and _is_turned(parallel, reference)
        ):
            reference = reference.swapaxes(0, 1)
            twins = {name: context.twins[name].swapaxes(0, 1)} if name in context.twins else {}
            context = replace(context, twins=twins)
        if len(parallel.shape) != reference.ndim:
            message = f"It has shape {parallel.shape}, and the reference {reference.shape}."
            ranks = parallel.mesh.ranks
            return Finding(name, False, cause="shape", message=message, ranks=ranks, role=pair.role)
        placements, pieces = Placements(parallel.layout.placements), parallel.locals()
        if pair.before and parallel.layout.partials:
            placements = Placements([R] * parallel.mesh.ndim)
            pieces = dict.fromkeys(pieces, change(whole(parallel), whole(pair.before)))
        elif pair.before:
            pieces = changes_by_rank(parallel, whole(pair.reference), whole(pair.before))
        return compare(name, reference, pieces, parallel.mesh, placements, context)

    def hand_over(self) -> None:
        """Give the reference the parallel run's gradients, weights and buffers among the pairs."""
        for pair in self.pairs:
            holder, is_gradient = pair.holder, pair.role == "gradient"
            if holder is None or pair.parallel is None:
                continue
            if pair.name in self._identical and (holder.grad is not None or not is_gradient):
                continue
            value = DistArray.distribute(whole(pair.parallel), holder.value.layout)
            value = value.astype(holder.dtype).on_device(holder.value.on_gpu)
            if is_gradient:
                holder.grad = Tensor(value)
            else:
                holder.value = value


def is_rearranged(pair: Pair, precision: Precision) -> bool:
    """Whether a tensor has another shape, or the reference's values in another order."""
    if pair.parallel is None or pair.parallel.shape != pair.reference.shape:
        return pair.parallel is not None
    ours, theirs = (np.sort(whole(value), None) for value in (pair.parallel, pair.reference))
    return compare(pair.name, theirs, {0: ours}, "all=1", "R", Context(precision.name)).matches


class _Compared(Mapping[str, np.ndarray]):
    """The references as they are compared. An update's is worked out when it is asked for."""

    def __init__(self, pairs: dict[str, Pair]) -> None:
        self._pairs = pairs

    def __getitem__(self, name: str) -> np.ndarray:
        pair = self._pairs[name]
        value = whole(pair.reference)
        return change(value, whole(pair.before)) if pair.before else value

    def __contains__(self, name: object) -> bool:
        return name in self._pairs

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)


def _exact(pair: Pair) -> Finding:
    assert pair.parallel is not None
    spelled = str(Placements(pair.parallel.layout.placements))
    errors = dict.fromkeys(pair.parallel.mesh.ranks, 0.0)
    return Finding(pair.name, True, spelled, 0.0, rank_errors=errors, role=pair.role)


def _undecided(pair: Pair) -> Finding:
    return replace(_exact(pair), error=math.inf, undecided=True, message=_NOISE)


def _is_settled(finding: Finding) -> bool:
    """Whether measuring the noise could add nothing."""
    return finding.matches or finding.message == _NOISE


def _is_turned(parallel: DistArray, reference: np.ndarray) -> bool:
    if reference.ndim < 3 or parallel.shape != reference.swapaxes(0, 1).shape:
        return False
    if parallel.shape != reference.shape:
        return True
    ours, theirs = whole(parallel).astype(np.float64), reference.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.nansum(abs(ours - theirs.swapaxes(0, 1))) < np.nansum(abs(ours - theirs)))
