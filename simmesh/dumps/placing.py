"""Put each tensor's pieces in their place: as declared, as the shapes suggest, or by value."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from simmesh.compare.align.placed import Placed, View
from simmesh.compare.evidence import Evidence
from simmesh.compare.limits import Context
from simmesh.compare.roles import OUTCOMES, Holder
from simmesh.compare.tiling import Declared
from simmesh.compare.verdict import by_shape, is_quiet, nearest
from simmesh.dumps.claims import claimed, cut_checkpointed
from simmesh.dumps.pairing import Pairing
from simmesh.formats.layout_file import lookup
from simmesh.formats.stored import Array, LazyArrays, Stored

if TYPE_CHECKING:  # a dump that fits by name and shape never imports it
    from simmesh.compare.align.aligner import Aligner

_PATIENCE = 4  # after so many mismatches in a row, no search by value will find anything
_TELLING = 4  # in 16 bits, a shorter row has an equal by chance


@dataclass(frozen=True)
class Case:
    """One tensor of the reference, and the pieces that may be its own.

    declared: its placements, where each rank has one piece. None where ranks have several.
    enforced: the user declared them, so no other arrangement will do.
    plain: the pieces as these placements, or else their shapes, have them.
    """

    name: str
    evidence: Evidence
    pieces: Mapping[Holder, Stored]
    declared: Declared | None
    enforced: bool
    plain: Placed


class Placer:
    """`views` are where the tensors so far were put. The caller adds those that turn out right."""

    def __init__(self, pairing: Pairing, context: Context) -> None:
        self._pairing, self._context, self._mesh = pairing, context, pairing.layout.mesh
        self.views: dict[str, View] = {}
        self.by_value = False  # whether any of them needed more than its shapes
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
            return Case(name, evidence, pieces, form.placements, True, plain)
        if not declared and pairing.roles[name] in ("input", "activation"):
            reference = _as_broadcast(reference, pieces)
        own = self._same_call(name, pieces)
        if own is None:
            arrays = LazyArrays(dict(enumerate(pieces.values())))
            evidence = Evidence(name, reference, arrays, self._mesh, self._context)
            evidence = evidence.holding(arrays, [holder.rank for holder in pieces])
            return Case(name, evidence, pieces, None, False, Placed())
        claim = next((piece.claim for piece in own.values() if piece.claim), None)
        enforced = bool(declared or pairing.checkpoint or (claim and not claim.mesh_shape))
        by_rank: Mapping[int, Array] = LazyArrays({h.rank: piece for h, piece in own.items()})
        if pairing.checkpoint:
            by_rank, declared = cut_checkpointed(*own.values(), stored, self._mesh, declared)
        options = [(self._mesh, declared)] if declared else claimed(own, self._mesh, stored)
        for mesh, placements in options:
            evidence = Evidence(name, reference, by_rank, mesh, self._context)
            if candidates := by_shape(evidence, placements):
                suspects = nearest(evidence, candidates, inferred=None in placements)
                shapes = {holder: piece.shape for holder, piece in own.items()}
                view = View(
                    reference.shape, shapes, None if pairing.checkpoint else suspects[0].tiling
                )
                return Case(name, evidence, pieces, placements, enforced, Placed(suspects, view))
        return Case(name, evidence, pieces, placements, enforced, Placed())

    def _same_call(self, name: str, pieces: Mapping[Holder, Stored]) -> dict[Holder, Stored] | None:
        """One piece for each rank, if the ranks call the layer as often as the reference does."""
        parsed = self._pairing.parsed[name]
        own = {holder: piece for holder, piece in pieces.items() if holder.call == parsed.call}
        ranks = {holder.rank for holder in pieces}
        alike = len(own) == len(ranks) == len(pieces) / len(self._pairing.calls[parsed.stem])
        return own if alike and {holder.rank for holder in own} == ranks else None

    def place(self, case: Case) -> Placed:
        """The view that suits the pieces best, among those that they are allowed."""
        subject = self._pairing.subject(case.name)
        guide = self.views.get(subject or "")
        bound = bool(guide and (guide.searched or guide.follows))
        quiet = case.plain.suspects and is_quiet(case.plain.suspects[0])
        if case.enforced or (quiet and not bound):
            return case.plain
        if case.plain.matches and not bound and not self.by_value and not self._is_key(case):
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
        if best.within_reach or not self._is_constant(subject):
            return best
        best = nearest_of(chain([best, case.plain], self._as_before(case)))
        if not best.within_reach and not case.plain.suspects:
            best = nearest_of([best, self._search(case)])
        return best

    def _is_constant(self, name: str) -> bool:
        values = self._pairing.references[name].load()
        return not values.size or bool((values == values.flat[0]).all())

    def keep(self, name: str, view: View) -> None:
        self.views[name] = view
        if view.tiling is None and view.arrangement is not None:
            self.by_value = True
        if len(self._pairing.calls[(parsed := self._pairing.parsed[name]).stem]) > 1:
            self.aligner.remember_calls(parsed.call, view.shapes)


def _as_broadcast(reference: Array, pieces: Mapping[Holder, Stored]) -> Array:
    """Without the repeats along a leading axis that the ranks broadcast, as they may positions."""
    shapes = {piece.shape for piece in pieces.values()}
    if reference.ndim < 2 or any(len(shape) != reference.ndim for shape in shapes):
        return reference
    if len(reference) > 1 and {shape[0] for shape in shapes} == {1}:
        first = reference[:1]
        return first if all(np.array_equal(first[0], row) for row in reference) else reference
    return reference
