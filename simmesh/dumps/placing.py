"""Put each tensor's pieces in their place: as declared, as the shapes suggest, or by value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from simmesh.compare.align.placed import Placed, View
from simmesh.compare.evidence import Evidence
from simmesh.compare.limits import Context
from simmesh.compare.roles import OUTCOMES, Holder
from simmesh.compare.tiling import Declared, Tiling
from simmesh.compare.verdict import by_shape, is_quiet, nearest
from simmesh.dumps.claims import claimed, cut_checkpointed
from simmesh.dumps.pairing import Pairing
from simmesh.formats.layout_file import lookup
from simmesh.formats.stored import Array, LazyArrays, Shape, Stored
from simmesh.layout import ProcessMesh

if TYPE_CHECKING:  # a dump that fits by name and shape never imports it
    from simmesh.compare.align.aligner import Aligner

_PATIENCE = 4  # after so many mismatches in a row, no search by value will find anything
_TELLING = 4  # in 16 bits, a shorter row has an equal by chance


@dataclass(frozen=True)
class Case:
    """One tensor of the reference, and the pieces that may be its own.

    declared: its placements, where each rank has one piece. None where ranks have several.
    enforced: the user declared them, so no other arrangement will do.
    """

    name: str
    evidence: Evidence
    pieces: Mapping[Holder, Stored]
    declared: Declared | None
    enforced: bool
    lay_out: Callable[[], Placed] = Placed

    @cached_property
    def plain(self) -> Placed:
        """The pieces as these placements, or else their shapes, have them."""
        return self.lay_out()


class Placer:
    """`views` are where the tensors so far were put. The caller adds those that turn out right."""

    def __init__(self, pairing: Pairing, context: Context) -> None:
        self._pairing, self._context, self._mesh = pairing, context, pairing.layout.mesh
        self.views: dict[str, View] = {}
        self.by_value = False  # whether any of them needed more than its shapes
        self._habits: dict[object, str | None] = {}  # the last of an outline, if it was so
        self.failures = 0  # in a row

    @cached_property
    def aligner(self) -> Aligner:
        from simmesh.compare.align.aligner import Aligner

        return Aligner(self._mesh, self.views)

    def case(self, name: str, pieces: Mapping[Holder, Stored] | None = None) -> Case:
        pairing, layout = self._pairing, self._pairing.layout
        pieces = pairing.pieces(name) if pieces is None else pieces
        stored, subject = pairing.references[name], pairing.subject(name)
        reference, declared = stored.load(), lookup(layout.placements, name)
        inherited = subject and not declared and lookup(layout.pieces, subject)
        if form := lookup(layout.pieces, name) or inherited:
            from simmesh.dumps.declared import as_declared

            own = self._same_call(name, pieces) if form.micro_batches is None else None
            evidence, plain = as_declared(name, reference, own or pieces, form, self._context)
            return Case(name, evidence, pieces, form.placements, True, lambda: plain)
        if not declared and pairing.roles[name] in ("input", "activation"):
            reference = _as_broadcast(reference, pieces)
        own = self._same_call(name, pieces)
        if own is None:
            arrays = LazyArrays(dict(enumerate(pieces.values())))
            evidence = Evidence(name, reference, arrays, self._mesh, self._context)
            evidence = evidence.holding(arrays, [holder.rank for holder in pieces])
            return Case(name, evidence, pieces, None, False)
        claim = next((piece.claim for piece in own.values() if piece.claim), None)
        enforced = bool(declared or pairing.checkpoint or (claim and not claim.mesh_shape))
        by_rank: Mapping[int, Array] = LazyArrays({h.rank: piece for h, piece in own.items()})
        options: list[tuple[ProcessMesh, Declared]] = (
            [(self._mesh, declared)] if declared else claimed(own, self._mesh, stored)
        )
        if pairing.checkpoint:
            (whole,) = own.values()
            by_rank, dealt = cut_checkpointed(whole, stored, self._mesh, declared)
            options = [(self._mesh, dealt)]
        for mesh, placements in options:
            evidence = Evidence(name, reference, by_rank, mesh, self._context)
            if candidates := by_shape(evidence, placements):
                shapes = {} if pairing.checkpoint else {h: piece.shape for h, piece in own.items()}
                lay_out = partial(_laid_out, evidence, candidates, None in placements, shapes)
                return Case(name, evidence, pieces, placements, enforced, lay_out)
        return Case(name, evidence, pieces, placements, enforced)

    def _same_call(self, name: str, pieces: Mapping[Holder, Stored]) -> dict[Holder, Stored] | None:
        """One piece for each rank, if the ranks call the layer as often as the reference does."""
        parsed = self._pairing.parsed[name]
        own = {holder: piece for holder, piece in pieces.items() if holder.call == parsed.call}
        ranks = {holder.rank for holder in pieces}
        alike = len(own) == len(ranks) == len(pieces) / len(self._pairing.calls[parsed.stem])
        return own if alike and {holder.rank for holder in own} == ranks else None

    def place(self, case: Case) -> Placed:
        """The view that suits the pieces best, among those that they are allowed."""
        if not case.evidence.reference.size:
            return case.plain
        subject = self._pairing.subject(case.name)
        guide = self.views.get(subject or "")
        bound = bool(guide and (guide.searched or guide.follows))
        if not case.enforced and not guide and (like := self._habits.get(self._outline(case))):
            placed = self.aligner.as_the_like(case.evidence, case.pieces, like)
            if is_quiet(placed.suspects[0]):
                return placed
        if case.enforced or (case.plain.suspects and not bound and self._is_settled(case)):
            return case.plain
        from simmesh.compare.align.aligner import as_copies, nearest_of

        if math.prod(case.evidence.reference.shape) == 1:
            return case.plain if case.plain.suspects else as_copies(case.evidence, case.pieces)
        if subject and guide and (guided := self._guided(case, subject, bound)):
            return guided
        best = nearest_of(chain([case.plain], self._as_before(case)))
        if self._is_worth_a_search(case, best):
            best = nearest_of([best, self._search(case)])
        return best

    def _is_settled(self, case: Case) -> bool:
        """Whether no other view could suit the pieces better than that of their shapes."""
        suspect, others = case.plain.suspects[0], self.by_value or self._is_key(case)
        return is_quiet(suspect) or (suspect.matches and not others) or suspect.in_place

    def _outline(self, case: Case) -> object:
        """What tensors share that are likely to be arranged alike. None where that is in doubt."""
        slots = {(h.rank, h.call): piece.shape for h, piece in case.pieces.items()}
        if not self.by_value or len(slots) < len(case.pieces) or any(case.declared or ()):
            return None
        return case.evidence.reference.shape, self._pool(case), *slots.items()

    def _is_key(self, case: Case) -> bool:
        return case.evidence.subject.role in ("input", "parameter", "buffer")

    def _pool(self, case: Case) -> int | None:
        """The reference's call, if some of the ranks' calls may be of another call or layer."""
        parsed = self._pairing.parsed[case.name]
        shared = parsed.stem in self._pairing.shared and any(h.call > 1 for h in case.pieces)
        return parsed.call if shared or len(self._pairing.calls[parsed.stem]) > 1 else None

    def _as_before(self, case: Case) -> Iterator[Placed]:
        disputed = case.declared is not None and set(case.declared) != {None}
        for placed in self.aligner.as_before(case.evidence, case.pieces, self._pool(case)):
            assert placed.view
            # Where the stack says otherwise, the values alone speak for this view.
            yield replace(placed, view=replace(placed.view, searched=True)) if disputed else placed

    def _is_worth_a_search(self, case: Case, best: Placed) -> bool:
        if best.suspects and best.suspects[0].in_place:
            return False
        if best.within_reach:  # but a copy has no rounding: its values may only be alike
            return self._is_key(case) and best.error > 0 and not is_quiet(best.suspects[0])
        if case.evidence.stick.exact and best.suspects and not self._is_key(case):
            return False  # small integers are found in any order
        evidence = case.evidence
        short = evidence.precision.coarse and evidence.reference.shape[-1] < _TELLING
        return self.failures < _PATIENCE and not (short and best.error < 0.5)

    def _search(self, case: Case) -> Placed:
        pooled, tiled = self._pool(case) is not None, bool(case.plain.suspects)
        return self.aligner.search(case.evidence, case.pieces, pooled, tiled)

    def _guided(self, case: Case, subject: str, bound: bool) -> Placed | None:
        """A gradient or an update lies as its subject does, and its own values have no say.

        They have if the subject is constant, since its values then did not show where it lies.
        """
        from simmesh.compare.align.aligner import nearest_of

        role, pieces = case.evidence.subject.role, case.pieces
        if role not in OUTCOMES:  # of its calls, and of its stage
            pieces = {h: p for h, p in pieces.items() if h in self.views[subject].shapes}
        guided = self.aligner.as_its_subject(case.evidence, pieces, subject) if pieces else None
        if guided is None and (bound or not case.plain.suspects):
            return None
        best = nearest_of(filter(None, [None if bound else case.plain, guided]))
        if best.within_reach or not self.is_constant(subject):
            return best
        best = nearest_of(chain([best, case.plain], self._as_before(case)))
        if not best.within_reach and not case.plain.suspects:
            best = nearest_of([best, self._search(case)])
        return best

    def is_constant(self, name: str) -> bool:
        values = self._pairing.references[name].load()
        return not values.size or bool((values == values.flat[0]).all())

    def keep(self, case: Case, view: View, right: bool) -> None:
        """Take note of where a tensor was put, which may be where it is not quite `right`."""
        self.views[case.name] = view
        self.by_value |= view.arrangement is not None
        if right and (outline := self._outline(case)):
            self._habits[outline] = case.name if view.arrangement else None
        if call := self._pool(case):
            self.aligner.remember_calls(call, view.shapes)


def _laid_out(
    evidence: Evidence, candidates: list[Tiling], inferred: bool, shapes: Mapping[Holder, Shape]
) -> Placed:
    suspects = nearest(evidence, candidates, inferred)
    view = View(evidence.reference.shape, shapes, suspects[0].tiling) if shapes else None
    return Placed(suspects, view)


def _as_broadcast(reference: Array, pieces: Mapping[Holder, Stored]) -> Array:
    """Without the repeats along a leading axis that the ranks broadcast, as they may positions."""
    shapes = {piece.shape for piece in pieces.values()}
    if reference.ndim < 2 or any(len(shape) != reference.ndim for shape in shapes):
        return reference
    if len(reference) > 1 and {shape[0] for shape in shapes} == {1}:
        first = reference[:1]
        return first if all(np.array_equal(first[0], row) for row in reference) else reference
    return reference
