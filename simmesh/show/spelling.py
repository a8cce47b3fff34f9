"""A layout as Paddle, PyTorch and JAX write it. A spelling gives every rank the same indices."""

import json
import math
from collections.abc import Sequence
from itertools import permutations, product
from typing import NamedTuple

from simmesh.layout import Layout, Partial, Placement, ProcessMesh, R, Shard
from simmesh.layout.layout import placements_of
from simmesh.layout.placement import Split


class Spelling(NamedTuple):
    """`code` is None where the stack cannot say it, and `note` then says why."""

    code: str | None
    note: str = ""

    def __str__(self) -> str:
        return "  # ".join(filter(None, [self.code or "none", self.note]))


def spellings(layout: Layout) -> dict[str, Spelling]:
    return {"Paddle": in_paddle(layout), "PyTorch": in_pytorch(layout), "JAX": in_jax(layout)}


def in_paddle(layout: Layout) -> Spelling:
    """With `import paddle.distributed as dist`."""
    if any(len(splits) > 1 and _is_strided(splits) for splits in layout.splits):
        plain = _without_split_factors(layout)
        if plain is None:
            return Spelling(None, "a split factor must have its axis to itself")
        layout = plain
    strided = [axis for axis, splits in enumerate(layout.splits) if _is_strided(splits)]
    if len(strided) > 1:
        return Spelling(None, "only one axis may have a split factor")
    if strided and not _divides(layout, strided[0]):
        return Spelling(None, "a split factor needs even pieces")
    fails = any(_starts_past_the_end(layout, axis) for axis in range(len(layout.shape)))
    entries = map(_paddle_placement, _essential(layout, layout.splits))
    return Spelling(f"[{', '.join(entries)}]", "raises on an empty shard here" if fails else "")


def _paddle_placement(placement: Placement) -> str:
    if isinstance(placement, Partial):
        return f"dist.Partial(dist.ReduceType.kRed{placement.reduce_type.title()})"
    if not isinstance(placement, Shard):
        return "dist.Replicate()"
    factor = f", split_factor={placement.split_factor}" * (placement.split_factor > 1)
    order = "" if placement.shard_order is None else f", shard_order={placement.shard_order}"
    return f"dist.Shard({placement.dim}{factor}{order})"


def in_pytorch(layout: Layout) -> Spelling:
    """DTensor cuts in mesh order, and writes any other order as a split factor."""
    sizes, axes = layout.mesh.shape, []
    for splits in layout.splits:
        strided = [
            Split(dim, cut * math.prod(sizes[d] for d, _ in splits[:n] if d > dim))
            for n, (dim, cut) in enumerate(splits)
        ]
        axes.append(sorted(strided))
    placements = _essential(layout, axes)
    theirs = Layout(layout.mesh, placements, layout.shape)
    if not _hold_the_same(layout, theirs):
        return Spelling(None, "no _StridedShard cuts these pieces in this order")
    kinds = {kind for _, kind in layout.partials}
    if len(kinds) > 1 and kinds != {"sum", "avg"}:
        return Spelling(None, "only a sum and an average can be Partials of one tensor")
    fails = any(_strides_unevenly(theirs, axis) for axis in range(len(layout.shape)))
    note = "uneven: distribute_tensor needs src_data_rank=None" if fails else ""
    return Spelling(f"[{', '.join(map(_pytorch_placement, placements))}]", note)


def _pytorch_placement(placement: Placement) -> str:
    if isinstance(placement, Partial):
        kinds = {"sum": "", "prod": '"product"'}
        return f"Partial({kinds.get(placement.reduce_type, json.dumps(placement.reduce_type))})"
    if not isinstance(placement, Shard):
        return "Replicate()"
    if placement.split_factor > 1:
        return f"_StridedShard({placement.dim}, split_factor={placement.split_factor})"
    return f"Shard({placement.dim})"


def in_jax(layout: Layout) -> Spelling:
    """JAX turns the table round: an entry for each axis, which names the mesh dims that cut it."""
    plain = _without_split_factors(layout)
    if plain is None:
        return Spelling(None, "no split factors: reshape so that the sections are an axis")
    if uneven := [axis for axis in range(len(plain.shape)) if not _divides(plain, axis)]:
        return Spelling(None, f"no uneven shards: pad axis {uneven[0]}")
    if any(kind != "sum" for _, kind in plain.partials):
        return Spelling(None, "only a sum can be left unreduced")
    names = [json.dumps(name, ensure_ascii=False) for name in plain.mesh.dim_names]
    entries = []
    for splits in plain.splits:
        cutting = ", ".join(names[dim] for dim, _ in splits)
        entries.append(f"({cutting})" if len(splits) > 1 else cutting or "None")
    if plain.partials:
        entries.append(f"unreduced={{{', '.join(names[dim] for dim, _ in plain.partials)}}}")
    return Spelling(f"PartitionSpec({', '.join(entries)})")


def _essential(layout: Layout, axes: Sequence[Sequence[Split]]) -> tuple[Placement, ...]:
    """The placements that make these cuts and keep the layout's Partials."""
    kinds = dict(layout.partials)
    others = [Partial(kinds[dim]) if dim in kinds else R for dim in range(layout.mesh.ndim)]
    return placements_of(axes, others)


def _without_split_factors(layout: Layout) -> Layout | None:
    """The same blocks by a shard order alone, as `S0@1,S0@0` gives those of `S0/2,S0`."""
    orders = [
        permutations([Split(dim, 1) for dim, _ in splits])
        if _is_strided(splits) and len(splits) <= 4
        else [tuple(Split(dim, 1) for dim, _ in splits)]
        for splits in layout.splits
    ]
    trials = (Layout(layout.mesh, _essential(layout, a), layout.shape) for a in product(*orders))
    return next((trial for trial in trials if _hold_the_same(layout, trial)), None)


def _hold_the_same(first: Layout, second: Layout) -> bool:
    return first.splits == second.splits or all(
        first.runs_at(position) == second.runs_at(position) for position in range(first.mesh.size)
    )


def _is_strided(splits: Sequence[Split]) -> bool:
    return any(split.cut != 1 for split in splits)


def _divides(layout: Layout, axis: int) -> bool:
    cuts = [layout.mesh.shape[dim] * cut for dim, cut in layout.splits[axis]]
    return layout.shape[axis] % math.prod(cut for cut in cuts if isinstance(cut, int)) == 0


def _strides_unevenly(layout: Layout, axis: int) -> bool:
    """PyTorch pads a Shard's pieces to scatter them, and forgets to pad a _StridedShard's."""
    lengths = {layout.shape[axis]}
    for dim, cut in layout.splits[axis]:
        line = ProcessMesh.parse(f"line={layout.mesh.shape[dim]}")
        cuts = [Layout(line, [Shard(0, cut if isinstance(cut, int) else 1)], (n,)) for n in lengths]
        pieces = [{one.local_shape(rank)[0] for rank in line.ranks} for one in cuts]
        if cut != 1 and any(len(own) > 1 for own in pieces):
            return True
        lengths = set().union(*pieces)
    return False


def _starts_past_the_end(layout: Layout, axis: int) -> bool:
    """Paddle slices without clamping, so it cannot cut 5 into 2, 2, 1, 0."""
    lengths = {layout.shape[axis]}
    for dim, _ in layout.splits[axis]:
        parts = layout.mesh.shape[dim]
        chunks = {length: -(-length // parts) for length in lengths}
        if any((parts - 1) * chunk > length for length, chunk in chunks.items()):
            return True
        lengths = {*chunks.values(), *(n - (parts - 1) * chunk for n, chunk in chunks.items())}
    return False
