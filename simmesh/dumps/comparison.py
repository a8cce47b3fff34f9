"""Go through a reference's tensors in order, and then let what followed decide on the doubtful."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from simmesh.compare.align.placed import Placed
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import Finding
from simmesh.compare.limits import Context
from simmesh.compare.outcomes import Doubt, Entry, decide
from simmesh.compare.roles import OUTCOMES, WEIGHTS, Holder
from simmesh.compare.verdict import judge, learn, missing
from simmesh.dumps.pairing import Pairing
from simmesh.dumps.placing import Case, Placer
from simmesh.formats.layout_file import lookup
from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Stored

if TYPE_CHECKING:  # a dump that matches as it is needs neither
    from simmesh.dumps.doubts import Doubts
    from simmesh.dumps.flips import Flips


class Comparison:
    """`add` each name in execution order, with NumPy's warnings off, and then `conclude`."""

    def __init__(self, pairing: Pairing, context: Context) -> None:
        self._pairing, self._context = pairing, context
        self._placer = Placer(pairing, context)
        self._entries: dict[str, Entry] = {}
        self._narrowed: dict[str, tuple[str, str]] = {}  # (the reference's dtype, the ranks')
        self._row_counts: set[int] = set()
        self._computing = False
        self._knows_weights = "parameter" in pairing.roles.values()
        self.saw_a_number = False

    @cached_property
    def _doubts(self) -> Doubts:
        from simmesh.dumps.doubts import Doubts

        return Doubts(self._pairing, self._context, self._placer, self._entries)

    @cached_property
    def _flips(self) -> Flips:
        from simmesh.dumps.flips import Flips

        return Flips(self._pairing, self._context, self._suspect)

    def add(self, name: str) -> None:
        self._set_tolerance(name)
        stored = self._pairing.references[name]
        entry = self._measured(name) if self._pairing.pieces(name) else self._absent(name)
        if name in self._pairing.skipped and entry.finding.cause in ("missing", "shape"):
            message = f"It was not read, since it is {self._pairing.skipped[name]}."
            unread = Finding(name, True, message=message, noted=True, role=entry.finding.role)
            entry = Entry(unread, computed=False)
        if not entry.finding.ok and self._is_lost_in_a_buffer(name):
            note = "constant, so its values do not show where it lies in the flat buffer"
            unplaced = Finding(name, True, message=f"It is {note}.", noted=True, role="parameter")
            entry = Entry(unplaced, note=note, computed=False)
        entry.finding = self._located(entry.finding)
        entry.single = math.prod(stored.shape) == 1
        self._entries[name] = entry
        if entry.finding.matches:
            self._placer.failures = 0
            if entry.finding.role not in WEIGHTS and len(stored.shape) > 1:
                self._row_counts.add(math.prod(stored.shape[:-1]))
        elif not entry.finding.ok:
            self._placer.failures += 1
            self._context.mismatches += 1

    def conclude(self) -> tuple[list[Finding], list[str]]:
        """The findings, and notes on what was found on the way."""
        self._context.mismatches = 0  # a doubt that fails is the first, and worth a full diagnosis
        if self._placer.by_value:
            self._doubts.add_strays()
        findings = [entry.finding for entry in self._entries.values()]
        if any(entry.doubt for entry in self._entries.values()):
            findings = list(map(self._located, decide(list(self._entries.values()))))
        if "_flips" in vars(self):
            findings = self._flips.conclude(findings)
        notes = {name: entry.note for name, entry in self._entries.items() if entry.note}
        if not notes and not self._narrowed and all(f.verdict == "ok" for f in findings):
            return findings, []
        from simmesh.compare.summary import blame_a_cast, doubt_narrow_sums, notes_on, with_extent

        findings = doubt_narrow_sums(blame_a_cast(findings, self._narrowed), self._narrowed)
        findings = with_extent(findings)
        return findings, notes_on(findings, notes)

    def _is_lost_in_a_buffer(self, name: str) -> bool:
        pairing = self._pairing
        if pairing.roles[name] != "parameter" or not self._placer.is_constant(name):
            return False
        own = pairing.pieces(name) and pairing.parsed[name].stem not in pairing.shared
        matrices = (
            s for s in pairing.shared if len(pairing.references[pairing.calls[s][0]].shape) > 1
        )
        pieces = (piece for stem in matrices for piece in pairing.held[stem].values())
        return not own and any(len(piece.shape) == 1 for piece in pieces)

    def _set_tolerance(self, name: str) -> None:
        own = lookup(self._pairing.layout.tolerances, name)
        self._context.tolerance = self._pairing.layout.tolerance if own is None else own

    def _located(self, finding: Finding) -> Finding:
        """With the step and the line at which the ranks, or else the reference, made it."""
        pairing, name = self._pairing, finding.name
        tensors = [*pairing.pieces(name).values(), pairing.references[name]]
        if not finding.ok and (doubt := next(filter(None, (t.doubt for t in tensors)), None)):
            finding = replace(finding, fix=doubt)
        origins = [tensor.origin for tensor in tensors if tensor.origin]
        if not origins:
            return finding
        source = next((origin.source for origin in origins if origin.source), None)
        return replace(finding, step=origins[-1].step, source=source)

    def _is_computed(self, name: str, suspect: Suspect | None = None) -> bool:
        """Whether it is a result of the run. Without roles, all from the first sure one on are."""
        role, origin = self._pairing.roles[name], self._pairing.references[name].origin
        if role in ("input", *WEIGHTS) or origin:
            return role not in ("input", *WEIGHTS)
        # A weight is a copy, so rounding shows a result. So does the name that Recorder gives one.
        self._computing |= role == "gradient" or "out" in self._pairing.parsed[name].stem.split(".")
        if suspect and suspect.matches and suspect.evidence.ours == suspect.evidence.theirs:
            self._computing |= suspect.errors.whole > 0
        is_float = not is_exact(self._pairing.references[name].dtype)
        return self._computing or (self._knows_weights and is_float)

    def _absent(self, name: str) -> Entry:
        stored, role = self._pairing.references[name], self._pairing.roles[name]
        declared = lookup(self._pairing.layout.placements, name)
        failed = missing(name, self._context, declared or (None,))
        noted = replace(failed, ok=True, noted=True, cause=None, fix="")
        computed = self._is_computed(name)
        if not math.prod(stored.shape) or (role in OUTCOMES and not stored.load().any()):
            return Entry(noted, note="empty or all zeros, and on no rank", computed=False)
        if (
            role in OUTCOMES
            or declared
            or name in self._pairing.skipped
            or not (computed or role in ("input", "buffer"))
        ):
            return Entry(failed, computed=computed)
        return Entry(noted, lambda: failed, Doubt.ABSENT, computed=computed)

    def _measured(self, name: str) -> Entry:
        case, placed = self._placed(name)
        suspect = placed.suspects[0] if placed.suspects else None
        computed = self._is_computed(name, suspect)
        if not self.saw_a_number:
            values = case.evidence.reference.flat
            self.saw_a_number = bool(np.isfinite(values[:1]).any() or np.isfinite(values).any())
        if suspect and not placed.within_reach and (entry := self._doubts.rescaled(suspect)):
            return entry
        finding = judge(placed.suspects) if suspect else self._doubts.unplaced(case, placed)
        if not finding.ok:
            finding = self._flips.review(self._doubts.sharpened(case, placed, finding))
        if suspect and finding.ok and finding.cause is None:
            learn(suspect, finding)
            if case.evidence.ours.eps > case.evidence.theirs.eps:
                self._narrowed[name] = case.evidence.theirs.name, case.evidence.ours.name
        open_to_doubt = not finding.matches and not case.enforced
        if open_to_doubt and (entry := self._doubts.excused(case, placed, finding, computed)):
            self._keep(case, placed)
            return entry
        # A wrong weight's gradient is still to be judged.
        if finding.ok or (not computed and case.plain.suspects):
            self._keep(case, placed)
        if finding.ok and placed.view and placed.view.arrangement and not case.enforced:
            mismatch = partial(self._again, self._doubts.as_laid_out, name)
            return self._doubts.arranged(finding, placed.view, mismatch, computed, self._row_counts)
        follows = placed.view.follows if placed.view else frozenset()
        return Entry(finding, computed=computed, follows=follows)

    def _keep(self, case: Case, placed: Placed) -> None:
        if placed.view and self._pairing.roles[case.name] not in ("activation_gradient", "update"):
            self._placer.keep(case, placed.view, placed.matches)

    def _again(self, judged: Callable[[str], Finding], name: str) -> Finding:
        self._set_tolerance(name)
        return judged(name)

    def _placed(self, name: str) -> tuple[Case, Placed]:
        """Each stage of a pipeline has an input and an output, and only one has the model's."""
        case = self._placer.case(name)
        placed = self._placer.place(case)
        role = self._pairing.roles[name]
        settled = case.enforced or placed.within_reach
        if settled or role not in ("input", "activation") or len(set(self._stages.values())) == 1:
            return case, placed
        stages: dict[object, dict[Holder, Stored]] = {}
        for holder, piece in sorted(
            case.pieces.items(), key=lambda pair: self._stages[pair[0].rank]
        ):
            stages.setdefault(self._stages[holder.rank], {})[holder] = piece
        tried = []
        for pieces in (
            list(stages.values())[:: 1 if role == "input" else -1] if len(stages) > 1 else ()
        ):
            own = self._placer.case(name, pieces)
            tried.append((own, self._placer.place(own)))
            if tried[-1][1].within_reach:
                return tried[-1]
        return (
            tried[0] if tried and (tried[0][1].suspects or not placed.suspects) else (case, placed)
        )

    @cached_property
    def _stages(self) -> Mapping[int, tuple[int, ...]]:
        """Ranks of one stage begin with the same layer's output, and with the same weight."""
        firsts: dict[tuple[int, str], int] = {}
        for place, name in enumerate(self._pairing.references):
            for holder in self._pairing.pieces(name):
                firsts.setdefault((holder.rank, self._pairing.roles[name]), place)
        # A weight may be flat, and then whole on one rank. Its name is still on all.
        return {
            rank: tuple(firsts.get((rank, role), -1) for role in ("activation", "parameter"))
            for rank in self._pairing.layout.mesh.ranks
        }

    def _suspect(self, name: str) -> Suspect | None:
        suspects = self._placed(name)[1].suspects if self._pairing.pieces(name) else []
        return suspects[0] if suspects else None
