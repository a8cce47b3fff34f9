"""Pairing the two runs' tensors, and putting each pair to the comparison engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.reductions import is_float
from simmesh.comm.transport import look, look_at_all
from simmesh.compare.verdict import Context, Finding, compare
from simmesh.formats.precision import lowest, precision_of
from simmesh.layout import ProcessMesh
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.shaping import concatenate
from simmesh.tensor.redistribute import redistribute
from simmesh.training.run import StepResult


class Pair(NamedTuple):
    name: str
    layer: str
    parallel: Tensor | None
    reference: Tensor


def whole(tensor: Tensor) -> np.ndarray:
    """The global array, without a copy where the first rank holds it all."""
    value = tensor.value
    if value.layout.varying:
        return tensor.numpy()
    return to_host(look(("a look at", value), value.blocks, [0])[0])


def on_mesh(tensor: Tensor, mesh: ProcessMesh) -> Tensor:
    """A tensor without a mesh, as the replicas that it stands for."""
    return Tensor(redistribute(tensor.value, tensor.value.layout.met_on(mesh)))


def _seen(pairs: Sequence[Pair], mesh: ProcessMesh) -> list[Pair]:
    """The pairs, with copies of their tensors that this process holds whole."""
    values = [pair.reference.value for pair in pairs]
    values += [on_mesh(p.parallel, mesh).value for p in pairs if p.parallel is not None]
    blocks = look_at_all(("the comparison of", len(values), "tensors"), [v.blocks for v in values])
    copies = [Tensor(v.holding(v.layout, b)) for v, b in zip(values, blocks, strict=True)]
    ours = iter(copies[len(pairs) :])
    return [
        pair._replace(parallel=None if pair.parallel is None else next(ours), reference=reference)
        for pair, reference in zip(pairs, copies, strict=False)
    ]


class Judge:
    """Compares one group of pairs in order. Their rounding and their sizes set the tolerances."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        mesh: ProcessMesh,
        may_transpose: bool = False,
        straight: bool = False,
    ) -> None:
        self.pairs = pairs = _seen(pairs, mesh)
        self._mesh, self._may_transpose = mesh, may_transpose
        self._parallel = {p.name: p.parallel for p in pairs if p.parallel is not None}
        self._references = {pair.name: whole(pair.reference) for pair in pairs}
        dtypes = {
            t.dtype for pair in pairs for t in pair[2:] if t is not None and is_float(t.dtype)
        }
        precision = lowest(map(precision_of, dtypes)).name
        self._context = Context(precision, references=self._references, straight=straight)

    @property
    def was_lenient(self) -> bool:
        return self._context.is_lenient

    def parallel_value(self, name: str, like: Tensor) -> DistArray:
        """The parallel run's side of a pair, laid out as another tensor is."""
        value = DistArray.distribute(whole(self._parallel[name]), like.value.layout)
        return value.astype(like.dtype).on_device(like.value.on_gpu)

    def findings(self, reference: StepResult | None = None) -> list[Finding]:
        """Before a gradient fails, ask the reference's step if a ReLU could have switched."""
        found = [self._if_identical(pair) or self._in_full(pair) for pair in self.pairs]
        first = next((finding.name for finding in found if not finding.ok), "")
        share = (
            reference.share_of_relus_in_doubt() if reference and first.startswith("grad.") else 0
        )
        if share:
            self._context.allow_switched_relus(share)
            return self.findings()
        return found

    def _in_full(self, pair: Pair) -> Finding:
        return self.finding(pair.name, self._references[pair.name], pair.parallel)

    def _if_identical(self, pair: Pair) -> Finding | None:
        """Most of an expert's tensors have the reference's very bits, and there are thousands."""
        if pair.parallel is None or not pair.name.startswith(("grad.", "weight.", "initial.")):
            return None  # the engine learns from every output, also from one that is exact
        value = pair.parallel.value
        if value.blocks.spread.varying | value.layout.varying or not np.array_equal(
            to_host(value.blocks.arrays[0]), self._references[pair.name]
        ):
            return None
        exact = dict.fromkeys(value.mesh.ranks, 0.0)
        return Finding(pair.name, True, str(pair.parallel.placements), 0.0, rank_errors=exact)

    def finding(self, name: str, reference: np.ndarray, parallel: Tensor | None) -> Finding:
        if parallel is None:
            return compare(name, reference, {}, self._mesh)
        parallel = on_mesh(parallel, self._mesh)
        if parallel.ndim != reference.ndim:
            message = f"It has shape {parallel.shape}, and the reference {reference.shape}."
            return Finding(
                name, False, cause="shape", message=message, ranks=parallel.value.mesh.ranks
            )
        pieces, mesh, placements = parallel.locals(), parallel.value.mesh, parallel.placements
        found = compare(name, reference, pieces, mesh, placements, self._context)
        if not found.ok and self._may_transpose and reference.ndim >= 3:
            turned = compare(
                name, reference.swapaxes(0, 1), pieces, mesh, placements, self._context
            )
            return turned if turned.ok else found
        return found

    def culprit(
        self, parallel: StepResult, reference: StepResult, wrong_owners: set[str]
    ) -> str | None:
        """The first layer that was handed the right gradient, and made a wrong one of it."""
        if [c.layer for c in parallel.calls] != [c.layer for c in reference.calls]:
            return None
        for ours, theirs in reversed(list(zip(parallel.calls, reference.calls, strict=True))):
            if self._gradients_agree(ours.outputs, theirs.outputs) and (
                ours.layer in wrong_owners or not self._gradients_agree(ours.inputs, theirs.inputs)
            ):
                return ours.layer
        return None

    def _gradients_agree(self, ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> bool:
        return all(
            self.finding("grad.activation", whole(other.grad), mine.grad).ok
            for mine, other in zip(ours, theirs, strict=False)
            if mine.retains_grad and mine.grad is not None and other.grad is not None
        )


def output_pairs(
    parallel: StepResult, reference: StepResult, joined: bool
) -> tuple[list[Pair], list[str]]:
    """The outputs that both runs have, in the parallel run's order, and the names of the others.

    With `joined`, the runs cut the batch differently, so a layer's calls are put end to end.
    """
    ours, theirs = _by_name(parallel), _by_name(reference)
    pairs, left_out = [], [name for name in theirs if name not in ours]
    seen: Counter[str] = Counter()
    for layer, name, tensor in parallel.outputs:
        call, mine, others = seen[name], ours[name], theirs.get(name, [])
        seen[name] += 1
        if len(mine) == len(others):
            pairs.append(Pair(f"{name}#{call}" if call else name, layer, tensor, others[call]))
        elif call == 0 and joined and _lengths_agree(mine, others):
            pairs.append(Pair(name, layer, _end_to_end(mine), _end_to_end(others)))
        elif call == 0:
            left_out.append(name)
    return pairs, left_out


def _by_name(step: StepResult) -> dict[str, list[Tensor]]:
    found: dict[str, list[Tensor]] = {}
    for _, name, tensor in step.outputs:
        found.setdefault(name, []).append(tensor)
    return found


def _lengths_agree(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    alike = len({(t.ndim, t.shape[1:]) for t in ours + theirs}) == 1 and ours[0].ndim > 0
    return alike and sum(map(len, ours)) == sum(map(len, theirs))


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    return concatenate([tensor.detach() for tensor in tensors]) if len(tensors) > 1 else tensors[0]
