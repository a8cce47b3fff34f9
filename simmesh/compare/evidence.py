"""One tensor's reference and pieces, with the measurements that a verdict or a diagnosis needs."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from simmesh.compare.limits import JUMP, WIDEST, Context, Limits, Subject
from simmesh.compare.measure import (
    Copy,
    Errors,
    Yardstick,
    as_index,
    block_of,
    indexable,
    probes,
    wide_dtype,
)
from simmesh.compare.tiling import Tile, Tiling, holders_mesh
from simmesh.formats.precision import Precision, is_exact, lowest, precision_of
from simmesh.formats.stored import Array, Shape, Stored, headers
from simmesh.layout import ProcessMesh

_REDUCTIONS: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}


def stored_precision(*tensors: Array | Stored) -> Precision:
    """The lowest that any of these was saved in. A reader may have widened it since."""
    floats = [tensor for tensor in tensors if not is_exact(tensor.dtype)]
    return lowest(map(precision_of, {getattr(t, "widened_from", None) or t.dtype for t in floats}))


class Evidence:
    """The data, before any layout is assumed. Pieces are read when needed and never kept.

    A piece goes by the number of its rank, unless it came through `holding`.
    """

    def __init__(
        self,
        name: str,
        reference: Array,
        pieces: Mapping[int, Array],
        mesh: ProcessMesh,
        context: Context,
    ) -> None:
        self.name, self.reference, self.mesh, self.context = name, reference, mesh, context
        self._hold(pieces, None)
        described = headers(pieces).values()
        dtypes = {piece.dtype for piece in described}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else wide_dtype(*dtypes)
        self.theirs = stored_precision(headers(context.references).get(name, reference))
        self.ours = stored_precision(*described)
        self.precision = context.precision_for(self.theirs.name, self.ours.name)
        role = context.role_of(name)
        self.stick = Yardstick(reference, self._dtype, role == "activation")
        self.subject = Subject(role, self.precision, self.stick, self._twin())
        self.stick.counts_crossings = role == "activation" and (
            not context.references or bool(context.named("gradient"))
        )

    def _twin(self) -> Errors | None:
        twin = None if self.stick.exact else self.context.twins.get(self.name)
        if twin is None or twin.shape != self.reference.shape:
            return None
        errors = self.stick.measure_whole(twin)
        return errors if math.isfinite(errors.whole) else None

    def _hold(self, pieces: Mapping[int, Array], ranks: Sequence[int] | None) -> None:
        self._pieces, self._ranks, described = pieces, ranks, headers(pieces)
        self.shapes: dict[int, Shape] = {key: piece.shape for key, piece in described.items()}
        if self.reference.shape in ((), (1,)):  # stacks disagree on which of these a scalar is
            other = () if self.reference.shape else (1,)
            self.shapes |= {k: self.reference.shape for k, s in self.shapes.items() if s == other}
        self._shared = described is pieces  # in memory, where replicas may be one array

    def holding(self, pieces: Mapping[int, Array], ranks: Sequence[int]) -> "Evidence":
        """The same reference with other pieces, numbered from 0. Piece i is on ranks[i]."""
        other = copy.copy(self)
        other._hold(pieces, ranks)
        return other

    @property
    def holders(self) -> ProcessMesh:
        return holders_mesh(self.mesh, set(map(self.rank_of, self.shapes)))

    def rank_of(self, piece: int) -> int:
        return piece if self._ranks is None else self._ranks[piece]

    def piece(self, key: int) -> Array:
        return self._pieces[key].reshape(self.shapes[key])

    def copy(self, tiling: Tiling, keys: tuple[int, ...]) -> Copy:
        """The block that these pieces make between them."""
        ranks = tuple(map(self.rank_of, keys))
        if len(keys) == 1:
            return Copy(ranks, self.piece(keys[0]))
        # A term is rounded to its own size, which shows when large terms cancel.
        rounding = np.zeros(self.shapes[keys[0]], np.finfo(self.stick.dtype).dtype)

        def terms() -> Iterator[Array]:
            for key in keys:
                term = self.piece(key)
                if is_exact(term.dtype):
                    yield term if self.stick.exact else term.astype(self.stick.dtype)
                    continue
                wide = term.astype(self.stick.dtype, copy=False)
                np.hypot(rounding, self.ours.eps * np.abs(wide), out=rounding)
                yield wide

        values = _reduce(terms(), tiling.reductions)
        if any(kind not in ("sum", "avg") for kind, _ in tiling.reductions):
            return Copy(ranks, values)
        rounding /= math.prod(size for kind, size in tiling.reductions if kind == "avg")
        return Copy(ranks, values, np.where(np.isfinite(rounding), rounding, 0))

    def copies(self, tiling: Tiling, block: Tile) -> Iterator[Copy]:
        """A block's copies. Those made of the very same arrays come as one."""
        if not self._shared or len(block.copies) == 1:
            yield from (self.copy(tiling, keys) for keys in block.copies)
            return
        alike: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        arrays = {key: self._pieces[key] for keys in block.copies for key in keys}
        for keys in block.copies:
            alike.setdefault(tuple([id(arrays[key]) for key in keys]), []).append(keys)
        for group in alike.values():
            first = self.copy(tiling, group[0])
            ranks = tuple([self.rank_of(key) for keys in group for key in keys])
            yield Copy(ranks, first.values, first.slack)

    def measure(self, tiling: Tiling, give_up: float = math.inf) -> Errors:
        blocks = ((block.axes, self.copies(tiling, block)) for block in tiling.blocks)
        return self.stick.measure(blocks, give_up)

    def under(self, tiling: Tiling, give_up: float = math.inf, inferred: bool = True) -> "Suspect":
        errors = self.measure(tiling, give_up)
        return Suspect(self, tiling, errors, *self.context.limits(self.subject, errors), inferred)

    def fits(self, errors: Errors) -> bool:
        """Whether rounding could reach these errors."""
        return any(limits.allow(errors) for limits in self.context.limits(self.subject, errors))

    @cached_property
    def hopeless(self) -> float:
        """A row error that no rounding reaches: a measurement may stop beyond it."""
        worst = Errors(math.inf, math.inf, np.array([math.inf]), {})
        reach = self.context.limits(self.subject, worst)[1]
        return min(max(reach.row, JUMP * reach.whole), WIDEST)

    @property
    def closeness(self) -> float:
        """The relative error within which two rows count as the same, in a search by value."""
        match, reach = self.context.limits(self.subject, Errors(0.0, 0.0, np.zeros(1), {}))
        return min(max(2 * match.whole, reach.whole), WIDEST / 4)

    def assemble(self, tiling: Tiling) -> Array:
        """The global tensor, from the first copy of each block."""
        reduced = tiling.reductions and not self.stick.exact
        dtype = self.stick.dtype if reduced else self._dtype
        # Blocks found by value may leave out rows that only repeat others.
        whole = np.empty(self.stick.shape, dtype)
        if not tiling.layout:
            whole[...] = self.reference if whole.dtype.kind == "c" else self.reference.real
        for block in tiling.blocks:
            values = self.copy(tiling, block.copies[0]).values
            indexable(whole, block.axes)[as_index(block.axes)] = values
        return whole


def _reduce(terms: Iterator[Array], reductions: Sequence[tuple[str, int]]) -> Array:
    """Reduce terms that come in row-major order, the last mesh dim first."""
    if not reductions:
        return next(terms)
    (kind, size), inner = reductions[0], reductions[1:]
    total = _reduce(terms, inner)
    for _ in range(size - 1):
        total = _REDUCTIONS[kind](total, _reduce(terms, inner))
    return np.asarray(total / size if kind == "avg" else total)


@dataclass(frozen=True)
class Suspect:
    """The evidence under one tiling, with its errors and the limits that they are held to."""

    evidence: Evidence
    tiling: Tiling
    errors: Errors
    match: Limits
    reach: Limits
    inferred: bool = False

    @cached_property
    def matches(self) -> bool:
        return self.match.allow(self.errors)

    @cached_property
    def in_place(self) -> bool:
        """Whether every row is much nearer to its own than to others, so that none has moved."""
        stick = self.evidence.stick
        if stick.exact or not self.expected.size or not self.errors.worst < WIDEST:
            return False
        rows = self.expected.reshape(-1, self.expected.shape[-1])
        sample = rows[probes(len(rows), 64)][:, probes(rows.shape[1], 64)]
        sample = stick.tame(sample, sample)[1]
        spreads = (sample.std(axis=axis).mean() for axis in (0, 1) if sample.shape[axis] > 1)
        return bool(self.errors.worst * stick.rms * stick.zoom < WIDEST * min(spreads, default=0))

    @cached_property
    def actual(self) -> Array:
        """What the ranks computed, put together, with rows as the yardstick has them."""
        return self.evidence.stick.with_rows(self.evidence.assemble(self.tiling))

    @property
    def expected(self) -> Array:
        return self.evidence.stick.reference

    @cached_property
    def wrong_rows(self) -> Array:
        """A mask of the rows that are beyond rounding."""
        wrong: Array = self.errors.rows > min(self.match.row, self.errors.rows.max() / 2)
        return wrong

    @cached_property
    def wrong_ranks(self) -> tuple[int, ...]:
        by_rank = self.errors.by_rank
        bar = min(self.match.row, max(by_rank.values()) / 3)
        return tuple(sorted(rank for rank, error in by_rank.items() if error > bar))

    @property
    def worst_row(self) -> tuple[np.intp, ...]:
        return np.unravel_index(self.errors.rows.argmax(), self.errors.rows.shape)

    def explained_by(self, residual: Errors) -> bool:
        """A cause counts only if undoing it leaves rounding, and takes away most of the error."""
        shrunk = residual.whole <= self.errors.whole / 3 or residual.worst <= self.errors.worst / 3
        return shrunk and self.evidence.fits(residual)

    def mended_in_each_piece(self, undo: Callable[[Array, Array], Array]) -> bool:
        """Whether every copy of every block is right as `undo(copy, the reference's block)`."""
        evidence, stick = self.evidence, self.evidence.stick

        def mended(block: Tile) -> Iterator[Copy]:
            expected = block_of(evidence.reference, block.axes).astype(stick.dtype, copy=False)
            for each in evidence.copies(self.tiling, block):
                yield Copy(each.ranks, undo(each.values.astype(stick.dtype, copy=False), expected))

        blocks = ((block.axes, mended(block)) for block in self.tiling.blocks)
        return self.explained_by(stick.measure(blocks, evidence.hopeless))

    def mended_by(self, undo: Callable[[Array], object]) -> bool:
        """Whether `actual` is the reference once `undo` has changed a copy of it in place."""
        stick = self.evidence.stick
        corrected = self.actual.astype(np.float64 if stick.exact else stick.dtype)
        undo(corrected)
        if stick.has_masks:  # masks go in after the arithmetic that we undid
            np.copyto(corrected, self.actual, where=stick.masks(self.expected) & (self.actual != 0))
        return self.explained_by(stick.measure_whole(corrected.reshape(stick.shape)))
