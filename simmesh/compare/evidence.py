"""One tensor's reference and pieces, with the measurements that a verdict or a diagnosis needs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from simmesh.compare.limits import Context, Limits, Subject
from simmesh.compare.measure import Copy, Errors, Yardstick, as_index, wide_dtype
from simmesh.compare.tiling import Tile, Tiling, holders_mesh
from simmesh.formats.precision import is_exact, precision_of
from simmesh.formats.stored import Array, Shape, headers
from simmesh.layout import Layout, ProcessMesh

_REDUCTIONS: dict[str, Any] = {
    "sum": np.add,
    "avg": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "prod": np.multiply,
}


class Evidence:
    """The data, before any layout is assumed. Pieces are read when needed and never kept."""

    def __init__(
        self,
        name: str,
        reference: Array,
        pieces: Mapping[int, Array],
        mesh: ProcessMesh,
        context: Context,
    ) -> None:
        self.name, self.reference, self.mesh, self.context = name, reference, mesh, context
        self._pieces, described = pieces, headers(pieces)
        self.holders = holders_mesh(mesh, pieces.keys())
        self.shapes: dict[int, Shape] = {rank: piece.shape for rank, piece in described.items()}
        if reference.shape in ((), (1,)):  # stacks disagree on which of these a scalar is
            other = () if reference.shape else (1,)
            self.shapes |= {r: reference.shape for r, s in self.shapes.items() if s == other}
        dtypes = {piece.dtype for piece in described.values()}
        self.precision = context.precision_for(reference.dtype, *dtypes)
        self._dtype = dtypes.pop() if len(dtypes) == 1 else wide_dtype(*dtypes)
        self.subject = Subject(name, reference.shape, self.precision)
        self.stick = Yardstick(reference, self._dtype, self.subject.gradient)
        self._shared = described is pieces  # in memory, where replicas may be one array

    def piece(self, rank: int) -> Array:
        return self._pieces[rank].reshape(self.shapes[rank])

    def copy(self, layout: Layout, ranks: tuple[int, ...]) -> Copy:
        """The block that these ranks hold between them."""
        if len(ranks) == 1:
            return Copy(ranks, self.piece(ranks[0]))
        reductions = [(kind, layout.mesh.shape[dim]) for dim, kind in layout.partials]
        # A term is rounded to its own size, which shows when large terms cancel.
        rounding = np.zeros(self.shapes[ranks[0]], np.finfo(self.stick.dtype).dtype)

        def terms() -> Iterator[Array]:
            for rank in ranks:
                term = self.piece(rank)
                if is_exact(term.dtype):
                    yield term if self.stick.exact else term.astype(self.stick.dtype)
                    continue
                wide = term.astype(self.stick.dtype, copy=False)
                np.hypot(rounding, precision_of(term.dtype).eps * np.abs(wide), out=rounding)
                yield wide

        values = _reduce(terms(), reductions)
        if any(kind not in ("sum", "avg") for kind, _ in reductions):
            return Copy(ranks, values)
        rounding /= math.prod(size for kind, size in reductions if kind == "avg")
        return Copy(ranks, values, np.where(np.isfinite(rounding), rounding, 0))

    def copies(self, layout: Layout, block: Tile) -> Iterator[Copy]:
        """A block's copies. Those made of the very same arrays come as one."""
        if not self._shared or len(block.copies) == 1:
            yield from (self.copy(layout, ranks) for ranks in block.copies)
            return
        alike: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        arrays = {rank: self._pieces[rank] for ranks in block.copies for rank in ranks}
        for ranks in block.copies:
            alike.setdefault(tuple([id(arrays[rank]) for rank in ranks]), []).append(ranks)
        for group in alike.values():
            first = self.copy(layout, group[0])
            yield Copy(tuple([r for ranks in group for r in ranks]), first.values, first.slack)

    def measure(self, tiling: Tiling, give_up: float = math.inf) -> Errors:
        blocks = ((block.axes, self.copies(tiling.layout, block)) for block in tiling.blocks)
        return self.stick.measure(blocks, give_up)

    def limits(self, errors: Errors) -> Limits:
        if self.stick.exact:
            return Limits(0.0, 0.0)
        return self.context.limits(self.subject, errors)

    def fits(self, errors: Errors) -> bool:
        return self.limits(errors).allow(errors)

    @cached_property
    def hopeless(self) -> float:
        """The most that a row can ever be allowed: a measurement may stop beyond it."""
        return self.limits(Errors(math.inf, math.inf, np.array([math.inf]), {})).row

    def assemble(self, tiling: Tiling) -> Array:
        """The global tensor, from the first copy of each block."""
        reduced = self.stick.dtype if tiling.layout.partials and not self.stick.exact else None
        whole = np.empty(self.reference.shape, self._dtype if reduced is None else reduced)
        for block in tiling.blocks:
            whole[as_index(block.axes)] = self.copy(tiling.layout, block.copies[0]).values
        return whole


def _reduce(terms: Iterator[Array], reductions: list[tuple[str, int]]) -> Array:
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
    """The evidence under one tiling, whose errors want an explanation."""

    evidence: Evidence
    tiling: Tiling
    errors: Errors
    limits: Limits
    inferred: bool = False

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
        wrong: Array = self.errors.rows > min(self.limits.row, self.errors.worst / 2)
        return wrong

    @property
    def worst_row(self) -> tuple[np.intp, ...]:
        return np.unravel_index(self.errors.rows.argmax(), self.errors.rows.shape)

    def explained_by(self, residual: Errors) -> bool:
        """A cause counts only if undoing it leaves rounding, and takes away most of the error."""
        shrunk = residual.whole <= self.errors.whole / 3 or residual.worst <= self.errors.worst / 3
        return shrunk and self.evidence.fits(residual)

    def mended_by(self, undo: Callable[[Array], object]) -> bool:
        """Whether `actual` is the reference once `undo` has changed a copy of it in place."""
        stick = self.evidence.stick
        corrected = self.actual.astype(np.float64 if stick.exact else stick.dtype)
        undo(corrected)
        if stick.has_masks:  # masks go in after the arithmetic that we undid
            np.copyto(corrected, self.actual, where=stick.masks(self.expected) & (self.actual != 0))
        return self.explained_by(stick.measure_whole(corrected.reshape(stick.shape)))
