"""Tensors that are no plain match and no plain mismatch, each with what it would fail as."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from simmesh.compare.align.aligner import UNRELATED
from simmesh.compare.align.cuts import Cut, Grid
from simmesh.compare.align.describe import Description, describe
from simmesh.compare.align.placed import Placed, View
from simmesh.compare.align.strays import strays
from simmesh.compare.diagnoses import Cause
from simmesh.compare.evidence import Suspect, stored_precision
from simmesh.compare.finding import Finding
from simmesh.compare.limits import Context
from simmesh.compare.outcomes import Doubt, Entry
from simmesh.compare.own import follows_the_tokens, is_own, is_rescaled, is_share
from simmesh.compare.roles import OUTCOMES, WEIGHTS, Holder
from simmesh.compare.verdict import failed, judge, unmeasured, untiled, with_cause
from simmesh.dumps.pairing import Pairing
from simmesh.dumps.placing import Case, Placer

_OWN = "a term or a statistic of each rank's own"
_UNCLEARED = "If it is meant, declare it in a layout file, or record what is computed from it."


class Doubts:
    def __init__(
        self, pairing: Pairing, context: Context, placer: Placer, entries: Mapping[str, Entry]
    ) -> None:
        self._pairing, self._context = pairing, context
        self._placer, self._entries = placer, entries
        self._words: dict[object, Description] = {}
        self._token_cuts: dict[Cut, None] = {}
        self._looked_at = 0

    def unplaced(self, case: Case, placed: Placed) -> Finding:
        """The finding for pieces that cannot be put together."""
        by_shape = case.declared is not None and (not placed.fault or placed.fault.name == "shape")
        if by_shape and case.declared is not None and not (case.enforced and placed.fault):
            return untiled(case.evidence, case.declared)
        shapes = ", ".join(map(str, list(dict.fromkeys(case.evidence.shapes.values()))[:4]))
        message = f"The pieces, of shape {shapes}, have none of the reference's values."
        return unmeasured(case.evidence, placed.fault or Cause("shape", message))

    def sharpened(self, case: Case, placed: Placed, finding: Finding) -> Finding:
        """Where no layout comes near, what a search by value saw says more."""
        vague = finding.cause in ("unexplained", "replicas_differ") and placed.error > UNRELATED
        if vague and placed.fault and (placed.fault.name == "misplaced" or not case.plain.suspects):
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
        if (
            role == "update"
            and placed.suspects
            and self._is_the_weights_rounding(placed.suspects[0])
        ):
            message = "It differs only by the last digit of some of the new weights."
            unsure = replace(_noted(finding, ""), noted=False, undecided=True)
            return Entry(replace(unsure, message=message, fix="Run both in float64."))
        if role in OUTCOMES or finding.cause in ("nonfinite", "tie_flip"):
            return None
        if size == 1 and placed.suspects and (computed or role == "input"):
            return self._as_a_number(case, placed.suspects[0], finding, computed)
        if finding.ok or not (computed or role in ("input", "buffer")):
            return None
        if not placed.suspects and placed.fault is None:
            note = "not compared, since the pieces do not make the reference"
            noted = replace(_noted(finding, note), rank_errors={})
            return Entry(noted, lambda: finding, Doubt.ABSENT, note, computed)
        if not size or role == "activation_gradient":
            doubt, note = Doubt.UNEVEN, "different, in a way that reaches no parameter's gradient"
        elif (
            placed.fault and placed.fault.name != "replicas_differ" and finding.cause != "unreduced"
        ):
            return None  # the pieces have some of its values, and lack others
        elif computed and placed.suspects and is_own(placed.suspects[0], finding.cause):
            shown = finding.cause == "unreduced" or case.evidence.stick.exact
            doubt, note = Doubt.OWN if shown else Doubt.UNEVEN, _OWN
        else:
            return None
        return Entry(_noted(finding, note), lambda: finding, doubt, note, computed)

    def _is_the_weights_rounding(self, suspect: Suspect) -> bool:
        """An update is the difference of two weights, and has no more digits than they do."""
        subject = self._pairing.subject(suspect.evidence.name)
        if not subject or suspect.evidence.stick.exact or not suspect.errors.replicas_agree:
            return False
        weight = self._pairing.references[subject]
        actual, expected = (
            side.astype(np.complex128) for side in (suspect.actual, suspect.expected)
        )
        sizes = np.abs(weight.load().astype(np.complex128)).reshape(expected.shape) + np.abs(
            expected
        )
        gaps = np.abs(actual - expected)
        last_digit = (gaps > 0) & (gaps <= stored_precision(weight).eps * sizes)
        # If most of it is lost so, that is an optimizer that does not step.
        few = np.count_nonzero(last_digit) <= max(np.count_nonzero(expected) / 2, 2)
        restore = partial(np.copyto, src=suspect.expected, casting="unsafe", where=last_digit)
        return bool(few and last_digit.any()) and suspect.mended_by(restore)

    def _as_a_number(
        self, case: Case, suspect: Suspect, finding: Finding, computed: bool
    ) -> Entry | None:
        """A loss or a statistic may be of the holder's own tokens, or a share of the total."""
        pairing, evidence = self._pairing, case.evidence
        if any(math.prod(piece.shape) != 1 for piece in case.pieces.values()):
            return None
        values = {holder: piece.load().real.item() for holder, piece in case.pieces.items()}
        calls = [pairing.references[name] for name in pairing.calls[pairing.parsed[case.name].stem]]
        total = math.fsum(tensor.load().real.sum().item() for tensor in calls)
        counts = pairing.layout.mesh.size * max(holder.call for holder in values) * len(calls)
        own = follows_the_tokens(values, self._tokens(), 8 * evidence.ours.eps)
        given_to_backward = evidence.subject.role == "loss" and finding.cause != "replicas_differ"
        share = (own or given_to_backward) and is_share(values, total, counts, suspect.match.whole)
        if own and not share:
            message = (
                "Each rank has one for its own tokens, and neither their sum nor their mean gives "
                f"the reference's {total:.8g}: the mean is {np.mean(list(values.values())):.8g}."
            )
            fix = "Look at the labels of each rank, and at the count that it divides by."
            finding = replace(finding, ok=False, undecided=False, message=message, fix=fix)
            finding = replace(finding, cause=finding.cause or "unexplained")
        if own or share or finding.cause == "unreduced" or evidence.stick.exact or len(calls) > 1:
            return Entry(_noted(finding, _OWN), lambda: finding, Doubt.OWN, _OWN, computed, share)
        return None

    def _tokens(self) -> Callable[[Holder], object]:
        """A key that two holders share only if no tensor so far shows them with other tokens."""
        grids = self._placer.aligner.grids
        for name in islice(grids, self._looked_at, None):
            if (
                grids[name]
                and self._entries[name].computed
                and self._pairing.roles[name] not in OUTCOMES
            ):
                self._token_cuts |= dict.fromkeys(grids[name][0].axes[:-1][:2])
        self._looked_at = len(grids)

        def key(holder: Holder) -> object:
            parts = (cut.part(holder) for cut in self._token_cuts)
            return holder.call, *(part is not None and part.tobytes() for part in parts)

        return key if self._token_cuts else lambda holder: holder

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
        doubt, subject = None, self._entries.get(self._pairing.subject(finding.name) or "")
        pooled = len(self._pairing.calls[self._pairing.parsed[finding.name].stem]) > 1
        if view.searched:
            reordered = (
                computed and math.prod(view.shape[:-1]) in row_counts and found.is_shuffled()
            )
            more_data = role == "input" and found.left_over() and len(view.shape) > 1
            doubt = Doubt.REORDERED if reordered or (more_data and not pooled) else Doubt.ARRANGED
            if role in OUTCOMES and subject and not found.is_shuffled():
                doubt = None  # cut anew, as ZeRO does, under the name of a weight that is known
        if subject and subject.note and subject.finding.matches and not view.searched:
            return Entry(finding, mismatch, None, subject.note, computed, follows=view.follows)
        tokens = role not in (*WEIGHTS, *OUTCOMES) and len(view.shape) > (role != "input") + 1
        key = finding.name if view.searched else (view.follows, view.shape, *view.shapes.values())
        if key not in self._words:
            self._words[key] = describe(found, self._pairing.layout.mesh, tokens, pooled, computed)
        words, usual = self._words[key]
        innocent = doubt is Doubt.ARRANGED and (role == "input" or usual)
        return Entry(finding, mismatch, doubt, words, computed, innocent, follows=view.follows)

    def as_laid_out(self, name: str) -> Finding:
        """What is wrong with a tensor if its arrangement by value is not to be trusted."""
        case = self._placer.case(name)
        found = (
            f"By value it is right, {self._entries[name].note}, but nothing later confirms that."
        )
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
