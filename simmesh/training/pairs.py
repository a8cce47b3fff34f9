"""Which tensor of the parallel run goes with which of the reference."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from simmesh.formats.stored import Role
from simmesh.parallel.expert_parallel import ExpertParallel
from simmesh.parallel.tensor_parallel import ColWiseParallel, RowWiseParallel
from simmesh.tensor import Tensor
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.ops.shaping import concatenate
from simmesh.training.run import Run
from simmesh.training.watching import Passes, Update


class Pair(NamedTuple):
    name: str
    layer: str
    role: Role
    parallel: DistArray | None
    reference: DistArray
    before: DistArray | None = None  # of an update: the value that both runs started from
    holder: Tensor | None = None  # the reference's weight or buffer that this belongs to

    @property
    def values(self) -> list[DistArray]:
        return [value for value in (self.parallel, self.reference, self.before) if value]


class Pairing:
    """Pairs the tensors of two runs, at each point of a step."""

    def __init__(self, parallel: Run, single: Run) -> None:
        self._parallel, self._single = parallel, single
        self._parameters = _partners(parallel.parameters, single.parameters)
        ours, theirs = parallel.buffers(), single.buffers()
        self._buffers = [n for n in ours if n in theirs and ours[n].shape == theirs[n].shape]
        self.unpaired_buffers = sorted((ours.keys() | theirs.keys()) - set(self._buffers))
        self._joined = parallel.scenario.micro_batches != single.scenario.micro_batches
        optimizers = (run.scenario.optimizer for run in (parallel, single))
        self.clips = any(o.option(p, "grad_clip") for o in optimizers for p in o.parameters)
        # Choices are kept by layer, unless the runs have different layers.
        alike = [name for name, _ in parallel.layers] == [name for name, _ in single.layers]
        self.sites = [
            {id(layer): name for name, layer in run.layers if alike} for run in (parallel, single)
        ]
        self.may_rearrange = _rearranges(parallel) and not _rearranges(single)

    def initial(self) -> list[Pair]:
        ours, theirs = self._parallel.buffers(), self._single.buffers()
        both: list[tuple[Role, str, Tensor, Tensor]] = [("parameter", *p) for p in self._parameters]
        both += [("buffer", name, ours[name], theirs[name]) for name in self._buffers]
        return [
            Pair(f"initial.{name}", _owner(name), role, mine.value, other.value, holder=other)
            for role, name, mine, other in both
        ]

    def passes(
        self, parallel: Passes, reference: Passes, before: dict[str, DistArray]
    ) -> tuple[list[Pair], list[str]]:
        """The pairs in the parallel run's order, and the names of outputs that have none.

        `before` has the buffers as they were at the start.
        """
        pairs, left_out = _output_pairs(parallel, reference, self._joined)
        if parallel.error is None and parallel.loss is not None and reference.loss is not None:
            pairs.append(Pair("loss", "", "loss", parallel.loss.value, reference.loss.value))
            pairs += self._gradients(parallel, reference)
            pairs += self._changes(parallel.buffers, reference.buffers, before)
        return pairs, left_out

    def _gradients(self, parallel: Passes, reference: Passes) -> list[Pair]:
        """Where only the parallel run has a gradient, the reference's counts as zero."""
        reached = {leaf: n for n, leaf in enumerate(parallel.gradients)}
        pairs = []
        for name, ours, theirs in sorted(self._parameters, key=lambda p: reached.get(p[1], np.inf)):
            mine, other = parallel.gradients.get(ours), reference.gradients.get(theirs)
            if other is None and mine is not None:
                other = DistArray.without_mesh(np.zeros(theirs.shape, theirs.dtype))
            if other is not None:
                pairs.append(
                    Pair(f"grad.{name}", _owner(name), "gradient", mine, other, None, theirs)
                )
        return pairs

    def updates(self, parallel: Update, reference: Update, before: Update) -> list[Pair]:
        """AdamW all but ignores the scale of its gradients, so clipping must be seen directly."""
        pairs = []
        if parallel.clip_norm is not None and reference.clip_norm is not None:
            norms = parallel.clip_norm.value, reference.clip_norm.value
            pairs.append(Pair("clip_norm", "", "loss", *norms))
        for name, ours, theirs in self._parameters:
            if ours in parallel.clipped and theirs in reference.clipped:
                used = parallel.clipped[ours], reference.clipped[theirs]
                pairs.append(Pair(f"clipped.{name}", _owner(name), "update", *used))
        for name, ours, theirs in self._parameters:
            values = parallel.weights[ours], reference.weights[theirs], before.weights[theirs]
            pairs.append(Pair(f"weight.{name}", _owner(name), "update", *values, theirs))
        return [
            *pairs,
            *self._masters(parallel, reference, before),
            *self._changes(parallel.buffers, reference.buffers, before.buffers),
        ]

    def _masters(self, parallel: Update, reference: Update, before: Update) -> Iterator[Pair]:
        """They show the updates that are too small to move a 16-bit weight."""
        holders = self._single.masters()
        for name, ours, theirs in self._parameters:
            if ours in parallel.masters and theirs in reference.masters:
                start = before.masters.get(theirs, before.weights[theirs])
                values = parallel.masters[ours], reference.masters[theirs], start
                yield Pair(f"master.{name}", _owner(name), "update", *values, holders[theirs])

    def _changes(
        self, ours: dict[str, DistArray], theirs: dict[str, DistArray], before: dict[str, DistArray]
    ) -> list[Pair]:
        """The buffers that either run changed. One that takes a new shape is only a cache."""
        pairs, holders = [], self._single.buffers()
        for name in self._buffers:
            if (name in ours or name in theirs) and name in before and name in holders:
                values = ours.get(name, before[name]), theirs.get(name, before[name]), before[name]
                if values[1].shape == before[name].shape:
                    pairs.append(
                        Pair(f"buffer.{name}", _owner(name), "update", *values, holders[name])
                    )
        return pairs


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def _rearranges(run: Run) -> bool:
    """Sequence-parallel plans swap two axes, and a user's own may do anything."""
    plans = (plan for _, layer in run.layers for plan in layer.plans)
    harmless = ColWiseParallel | RowWiseParallel | ExpertParallel
    return any(getattr(plan, "need_transpose", not isinstance(plan, harmless)) for plan in plans)


def _partners(
    ours: dict[str, Tensor], theirs: dict[str, Tensor]
) -> list[tuple[str, Tensor, Tensor]]:
    """Each parameter with the reference's: by name, or else by order."""
    others = set(theirs.values())
    if shared := [name for name, p in ours.items() if p in others and p.requires_grad]:
        raise ValueError(f"both runs have the very same {shared[0]}: make the model inside build()")
    if ours.keys() == theirs.keys():
        return [(name, ours[name], theirs[name]) for name in ours]
    if [p.shape for p in ours.values()] == [p.shape for p in theirs.values()]:
        return list(zip(ours, ours.values(), theirs.values(), strict=True))
    raise ValueError(
        f"the runs have different parameters: only the parallel one has "
        f"{sorted(ours.keys() - theirs.keys())}, only the one-rank one "
        f"{sorted(theirs.keys() - ours.keys())}. The model's size must not depend on the mesh"
    )


def _output_pairs(
    parallel: Passes, reference: Passes, joined: bool
) -> tuple[list[Pair], list[str]]:
    """The outputs that both runs have, in the parallel run's order, and the names of the others.

    With `joined`, the runs cut the batch differently, so their micro-batches are put end to end.
    """
    ours, theirs = _grouped(parallel, joined), _grouped(reference, joined)
    counts, their_counts = (Counter(name for name, _ in groups) for groups in (ours, theirs))
    layers = {output.name: output.layer for output in parallel.outputs}
    unfinished = parallel.error is not None
    pairs, left_out = [], [name for name in their_counts if name not in counts and not unfinished]
    for (name, call), mine in ours.items():
        both = None
        if (name, call) in theirs and (unfinished or counts[name] == their_counts[name]):
            others = theirs[name, call]
            both = _end_to_end(mine, others, unfinished) if joined else (mine[0], others[0])
        if both:
            key = f"{name}#{call}" if call else name
            pairs.append(Pair(key, layers[name], "activation", both[0].value, both[1].value))
        else:
            left_out.append(name)
    return pairs, list(dict.fromkeys(left_out))


def _grouped(passes: Passes, joined: bool) -> dict[tuple[str, int], list[Tensor]]:
    """Each call's output. Where they are to be joined, that of every micro-batch."""
    groups: dict[tuple[str, int], list[Tensor]] = {}
    seen: Counter[str] = Counter()
    for _, name, call, tensor in passes.outputs:
        groups.setdefault((name, call if joined else seen[name]), []).append(Tensor(tensor.value))
        seen[name] += 1
    return groups


def _end_to_end(
    ours: list[Tensor], theirs: list[Tensor], unfinished: bool
) -> tuple[Tensor, Tensor] | None:
    """Along the batch axis: the first, or the second where a run has the sequence first."""
    for our_axis, their_axis in ((0, 0), (1, 0), (1, 1)):
        rests = {_without(t, our_axis) for t in ours} | {_without(t, their_axis) for t in theirs}
        if len(rests) > 1 or None in rests:
            continue
        rows = sum(t.shape[our_axis] for t in ours)
        more = sum(t.shape[their_axis] for t in theirs) - rows
        if more == 0 or (unfinished and more > 0):
            first_rows = (*[slice(None)] * their_axis, slice(rows))
            return _joined(ours, our_axis), _joined(theirs, their_axis)[first_rows]
    return None


def _without(tensor: Tensor, axis: int) -> tuple[int, ...] | None:
    return tensor.shape[:axis] + tensor.shape[axis + 1 :] if tensor.ndim > axis else None


def _joined(tensors: list[Tensor], axis: int) -> Tensor:
    return concatenate(tensors, axis) if len(tensors) > 1 else tensors[0]
