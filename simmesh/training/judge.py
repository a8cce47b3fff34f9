"""Putting pairs of tensors to the comparison engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.reductions import is_float
from simmesh.compare.verdict import Context, Finding, compare
from simmesh.formats.precision import Precision, precision_of
from simmesh.layout import Placements, ProcessMesh, R
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.training.looking import on_mesh, seen, whole
from simmesh.training.pairs import Pair
from simmesh.training.updates import change, changes_by_rank

_TIGHT = 32  # times eps in float32. In 16 bits that would hide real bugs, so there it is eps
_USELESS = 0.5  # a limit so wide that a tensor of half the size would pass


def tight_limit(dtype: np.dtype) -> float | None:
    """The relative error that passes with no more ado. None leaves it to the engine."""
    if not is_float(dtype) or dtype.itemsize > 4:
        return None
    precision = precision_of(dtype)
    return precision.eps * (1 if precision.coarse else _TIGHT)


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
        self._tight_contexts: dict[np.dtype, Context] = {}
        self._tight: dict[str, Finding] = {}
        self._identical = {pair.name for pair in self.pairs if _is_identical(pair)}

    def meets_tight_limits(self) -> bool:
        return all(self._tightly(pair).ok for pair in self.pairs)

    def tight_findings(self) -> list[Finding]:
        return list(map(self._tightly, self.pairs))

    def findings(self, precision: Precision, twins: Mapping[str, DistArray]) -> list[Finding]:
        """By the noise that a twin shows. `twins` has its tensors, by the pairs' names."""
        context = Context(
            precision.name,
            references=self._references,
            twins=self._twins(twins),
            roles=self._roles,
            straight=True,
        )
        findings = []
        for pair in self.pairs:
            found = self._tightly(pair) if pair.name in self._identical else self._by(context, pair)
            if not found.ok or found.undecided or found.tolerance >= _USELESS:
                found = tight if (tight := self._tightly(pair)).ok else found
            findings.append(replace(found, undecided=True) if _says_nothing(found) else found)
        return findings

    def _twins(self, twins: Mapping[str, DistArray]) -> Mapping[str, np.ndarray]:
        values = dict(zip(twins, seen(list(twins.values())), strict=True))
        return _Compared(
            {
                pair.name: pair._replace(reference=values[pair.name])
                for pair in self.pairs
                if pair.name in values and values[pair.name].shape == pair.reference.shape
            }
        )

    def _tightly(self, pair: Pair) -> Finding:
        if pair.name in self._identical:
            assert pair.parallel is not None
            spelled = str(Placements(pair.parallel.layout.placements))
            exact = dict.fromkeys(pair.parallel.mesh.ranks, 0.0)
            return Finding(pair.name, True, spelled, 0.0, rank_errors=exact, role=pair.role)
        if pair.name not in self._tight:
            dtype = pair.reference.dtype
            if dtype not in self._tight_contexts:
                self._tight_contexts[dtype] = Context(
                    dtype if is_float(dtype) else None,
                    tight_limit(dtype),
                    self._references,
                    roles=self._roles,
                )
            self._tight[pair.name] = self._by(self._tight_contexts[dtype], pair)
        return self._tight[pair.name]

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


def _is_identical(pair: Pair) -> bool:
    """Most of an expert's tensors have the reference's very bits, and there are thousands."""
    value = pair.parallel
    if value is None or value.blocks.spread.varying | value.layout.varying:
        return False
    return np.array_equal(to_host(value.blocks.arrays[0]), whole(pair.reference))


def _is_turned(parallel: DistArray, reference: np.ndarray) -> bool:
    if reference.ndim < 3 or parallel.shape != reference.swapaxes(0, 1).shape:
        return False
    if parallel.shape != reference.shape:
        return True
    ours, theirs = whole(parallel).astype(np.float64), reference.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return bool(np.nansum(abs(ours - theirs.swapaxes(0, 1))) < np.nansum(abs(ours - theirs)))


def _says_nothing(finding: Finding) -> bool:
    return finding.ok and finding.tolerance >= _USELESS
