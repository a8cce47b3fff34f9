"""Tensors that are no plain match and no plain mismatch, each with what it would fail as."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

from simmesh.compare.align.aligner import UNRELATED
from simmesh.compare.align.cuts import Grid
from simmesh.compare.align.describe import describe
from simmesh.compare.align.placed import Placed, View
from simmesh.compare.align.strays import strays
from simmesh.compare.diagnoses import Cause
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import Finding
from simmesh.compare.limits import Context
from simmesh.compare.outcomes import Doubt, Entry
from simmesh.compare.own import follows_the_tokens, is_own, is_rescaled, is_share
from simmesh.compare.roles import OUTCOMES, WEIGHTS, Holder
from simmesh.compare.verdict import failed, judge, unmeasured, untiled, with_cause
from simmesh.dumps.pairing import Pairing
from simmesh.dumps.placing import Case, Placer

_UNCLEARED = "If it is meant, declare it in a layout file, or record what is computed from it."


class Doubts:
    def __init__(
        self, pairing: Pairing, context: Context, placer: Placer, entries: Mapping[str, Entry]
    ) -> None:
        self._pairing, self._context = pairing, context
        self._placer, self._entries = placer, entries
        self._words: dict[object, str] = {}

    def unplaced(self, case: Case, placed: Placed) -> Finding:
        """The finding for pieces that cannot be put together."""
        by_shape = case.declared is not None and (not placed.fault or placed.fault.name == "shape")
        if by_shape and case.declared is not None and not (case.enforced and placed.fault):
            return untiled(case.evidence, case.declared)
        shapes = ", ".join(map(str, list(dict.fromkeys(case.evidence.shapes.values()))[:4]))
        message = f"The pieces, of shape {shapes}, have none of the reference's values."
        return unmeasured(case.evidence, placed.fault or Cause("shape", message))

    def sharpened(self, finding: Finding, placed: Placed) -> Finding:
        """Where no layout comes near, what a search by value saw says more."""
        vague = finding.cause in ("unexplained", "replicas_differ") and placed.suspects
        if vague and placed.fault and placed.error > UNRELATED and placed.fault.name == "misplaced":
            return with_cause(finding, placed.fault, finding.ranks)
        return finding

    def rescaled(self, suspect: Suspect) -> Entry | None:
        """An activation's gradient follows the loss of its rank, which is not the global one."""
        if suspect.evidence.subject.role != "activation_gradient" or not is_rescaled(suspect):
            return None
        note = "the reference times a factor, or terms of that, as each rank has its own loss"
        finding = _noted(failed(suspect, Cause("scaled", "")), note)
        return Entry(replace(finding, error=math.inf), note=note)

    def excused(self, case: Case, placed: Placed, finding: Finding, computed: bool) -> Entry | None:
        """The entry for a difference that a correct run may have too."""
        role, size = case.evidence.subject.role, case.evidence.reference.size
        if role in OUTCOMES or finding.cause in ("nonfinite", "tie_flip"):
            return None
        doubt, note = Doubt.OWN, "a term or a statistic of each rank's own"
        if size == 1 and placed.suspects and (computed or role == "input"):
            found = self._as_a_number(case, placed.suspects[0], finding)
            if found is None:
                return None
            doubt = found
        elif finding.ok or not (computed or role in ("input", "buffer")):
            return None
        elif not placed.suspects and placed.fault is None:
            doubt, note = Doubt.ABSENT, "not compared, since the pieces do not make the reference"
        elif not size or role == "activation_gradient":
            note = "different, in a way that reaches no parameter's gradient"
        elif not (computed and placed.suspects and is_own(placed.suspects[0], finding.cause)):
            return None
        elif finding.cause != "unreduced" and not case.evidence.stick.exact:
            doubt = Doubt.UNEVEN
        noted = _noted(finding, note)
        if doubt is Doubt.ABSENT:
            noted = replace(noted, rank_errors={})
        return Entry(noted, lambda: finding, doubt, note, computed)

    def _as_a_number(self, case: Case, suspect: Suspect, finding: Finding) -> Doubt | None:
        """A loss or a statistic may be of the holder's own tokens, or a share of the total."""
        pairing, evidence = self._pairing, case.evidence
        stem = pairing.parsed[case.name].stem
        if any(math.prod(piece.shape) != 1 for piece in case.pieces.values()):
            return None
        values = {holder: piece.load().real.item() for holder, piece in case.pieces.items()}
        calls = [t for n, t in pairing.references.items() if pairing.parsed[n].stem == stem]
        total = math.fsum(tensor.load().real.sum().item() for tensor in calls)
        counts = pairing.layout.mesh.size * max(holder.call for holder in values) * len(calls)
        limit = suspect.match.whole
        own = follows_the_tokens(values, self._tokens_of, 8 * evidence.ours.eps)
        given_to_backward = evidence.subject.role == "loss" and finding.cause != "replicas_differ"
        if (own or given_to_backward) and is_share(values, total, counts, limit):
            return Doubt.SHARE
        if own or finding.cause == "unreduced" or evidence.stick.exact or len(calls) > 1:
            return Doubt.OWN
        return None

    def _tokens_of(self, holder: Holder) -> object:
        """Equal for two holders only if no tensor so far shows them to have different tokens."""
        cuts = {
            cut: None
            for name, grids in self._placer.aligner.grids.items()
            if grids and self._entries[name].computed and self._pairing.roles[name] not in OUTCOMES
            for cut in grids[0].axes[:-1][:2]
        }
        parts = (cut.part(holder) for cut in cuts)
        return (holder.call, *(p is not None and p.tobytes() for p in parts)) if cuts else holder

    def arranged(
        self,
        finding: Finding,
        view: View,
        mismatch: Callable[[], Finding],
        computed: bool,
        row_counts: Collection[int],
    ) -> Entry:
        """The entry for a tensor that is right under a map that no layout gives."""
        found, role = view.arrangement, finding.role
        assert found
        doubt = None
        if view.searched:
            reordered = (
                computed and math.prod(view.shape[:-1]) in row_counts and found.is_shuffled()
            )
            more_data = role == "input" and found.left_over() and len(view.shape) > 1
            calls = self._pairing.calls[self._pairing.parsed[finding.name].stem]
            doubt = Doubt.REORDERED if reordered or (more_data and calls == 1) else Doubt.ARRANGED
            if role in OUTCOMES and self._pairing.subject(finding.name) and not found.is_shuffled():
                doubt = None  # cut anew, as ZeRO does, under the name of a weight that is known
        note = self._describe(finding.name, view)
        return Entry(finding, mismatch, doubt, note, computed, follows=view.follows)

    def _describe(self, name: str, view: View) -> str:
        assert view.arrangement
        subject = self._entries.get(self._pairing.subject(name) or "")
        if subject and subject.note and view.follows and not view.searched:
            return subject.note if subject.finding.matches else ""
        tokens = self._pairing.roles[name] not in (*WEIGHTS, *OUTCOMES) and len(view.shape) > 2
        key = name if view.searched else (view.follows, view.shape, *view.shapes.values())
        if key not in self._words:
            self._words[key] = describe(view.arrangement, self._pairing.layout.mesh, tokens)
        return self._words[key]

    def as_laid_out(self, name: str) -> Finding:
        """What is wrong with a tensor if its arrangement by value is not to be trusted."""
        case = self._placer.case(name)
        found = f"By value it is right, {self._entries[name].note}, but nothing after it is."
        if not case.plain.suspects:
            finding = self.unplaced(case, Placed())
            message = found if case.declared is None else f"{finding.message} {found}"
            return replace(finding, message=message, fix=f"{finding.fix} {_UNCLEARED}".strip())
        finding = judge(case.plain.suspects)
        if finding.cause in (None, "unexplained", "replicas_differ"):
            return with_cause(finding, Cause("shard_order", found, _UNCLEARED), finding.ranks)
        return finding

    def add_strays(self) -> None:
        """Hold the tensors of the forward pass against each other."""
        forward = {}
        for name, entry in self._entries.items():
            role = entry.finding.role
            if (
                entry.finding.matches
                and role not in OUTCOMES
                and (role == "input" or entry.computed)
            ):
                forward[name] = self._placer.aligner.grids.get(name, [])

        def fits(name: str, grid: Grid) -> bool:
            return Placed([self._under(name, grid)]).within_reach

        for stray in strays(forward, fits):
            entry = self._entries[stray.name]
            entry.mismatch = partial(self._as_a_stray, stray.name, stray.usual)
            if stray.slip:
                entry.finding, entry.doubt = entry.mismatch(), None
            else:
                entry.doubt = Doubt.REORDERED if stray.final else Doubt.STRAY

    def _under(self, name: str, grid: Grid) -> Suspect:
        case = self._placer.case(name)
        return grid.arrangement().apply(case.evidence, case.pieces)

    def _as_a_stray(self, name: str, usual: Grid) -> Finding:
        finding = judge([self._under(name, usual)])
        message = (
            "Its values are right, but for other tokens than the tensors around it have there."
        )
        fix = "Look for positions, a mask or labels that are not cut or ordered as the tokens are."
        cause = finding.cause if finding.cause in ("rows_permuted", "misplaced") else "misplaced"
        return with_cause(finding, Cause(cause, f"{message} {finding.message}", fix), finding.ranks)


def _noted(finding: Finding, note: str) -> Finding:
    quiet = replace(finding, cause=None, mesh_dim=None, factor=None, ranks=(), fix="")
    return replace(quiet, ok=True, noted=True, undecided=False, message=f"It is {note}.")
