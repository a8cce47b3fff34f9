"""Routes that flipped within rounding, in a dump, and the tensors that they reach."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul

from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import Finding, listing
from simmesh.compare.limits import Context
from simmesh.compare.roles import OUTCOMES, WEIGHTS
from simmesh.compare.routing import classify_routes, is_top_k
from simmesh.dumps.pairing import Pairing
from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array

_REPLAY = (
    "The flip is no bug, but the runs part ways here, so later differences cannot be judged. "
    "Give both runs the same routes, or use another batch or a higher precision."
)
_PIN = "Give both runs the same routes, or run both in float64."
# What a few tokens at other experts can look like.
_LOCAL_CAUSES = ("unexplained", "rows_dropped", "rows_permuted")


@dataclass
class Flips:
    """Takes a second look at each failed finding, in execution order."""

    pairing: Pairing
    context: Context
    view: Callable[[str], Suspect | None]  # a tensor where it fits best, if it fits anywhere
    tokens: dict[int, set[int]] = field(default_factory=dict)  # flipped ones, by the token count
    misrouted: set[str] = field(default_factory=set)  # tensors that no flip excuses
    first: str | None = None
    reached_activations: bool = False  # later layers may then pass a flip around

    def review(self, finding: Finding) -> Finding:
        if finding.cause in _LOCAL_CAUSES and is_exact(self.pairing.references[finding.name].dtype):
            finding = self._as_routes(finding)
        if finding.cause in _LOCAL_CAUSES and self.tokens:
            finding = self._as_consequence(finding)
        # With so few digits most batches have a flip, so asking for another is no help.
        reached = self.tokens and (self.reached_activations or finding.name not in self.misrouted)
        vague = finding.cause in (*_LOCAL_CAUSES, "scaled_locally") and finding.role not in WEIGHTS
        if reached and vague and self.context.precision_for().coarse:
            message = f"It differs, as it may after the flip in {self.first}."
            return replace(finding, ok=True, undecided=True, cause=None, message=message, fix=_PIN)
        return finding

    def conclude(self, findings: list[Finding]) -> list[Finding]:
        """A flip is a match only if all that follows it could still be judged."""
        failed = next((finding for finding in findings if not finding.ok), None)
        names = [finding.name for finding in findings]
        if self.first is None or failed is None or failed.cause not in _LOCAL_CAUSES:
            return findings
        at = names.index(self.first)
        if at < names.index(failed.name) and failed.name not in self.misrouted:
            findings[at] = replace(findings[at], ok=False, fix=_REPLAY)
        return findings

    def _as_routes(self, finding: Finding) -> Finding:
        ids = self.view(finding.name)
        name = ids and next(self._score_names(finding.name, ids.evidence.reference), None)
        if not ids or not name:
            return finding
        table, own = self.pairing.references[name].load(), self.view(name)
        if own and not own.matches and not self._confined(own):
            return finding
        changes = classify_routes(
            ids.evidence.reference,
            ids.evidence.assemble(ids.tiling),
            table,
            own.evidence.assemble(own.tiling) if own else None,
            self.context.precision,
        )
        # Behind an earlier flip a token has other scores, and may go anywhere.
        count = math.prod(table.shape[:-1])
        earlier = self.tokens.get(count, set())
        if astray := [token for token in changes.misrouted if token not in earlier]:
            self.misrouted.add(finding.name)
            note = f"No tie in {name} explains it: {listing('token', astray)} went astray."
            return replace(finding, message=f"{finding.message} {note}")
        flipped = sorted([*changes.flipped, *changes.misrouted])
        self.tokens[count] = earlier | set(flipped)
        self.first = self.first or finding.name
        message = f"Scores in {name} tie within rounding, and flip {listing('token', flipped)}."
        return replace(finding, ok=True, cause="tie_flip", message=message, fix="")

    def _score_names(self, name: str, ids: Array) -> Iterator[str]:
        """The scores that these ids were chosen by: as recorded, or found by trying."""
        references = self.pairing.references
        if self.pairing.routes.get(name) in references:
            yield self.pairing.routes[name]
            return
        for other, tensor in references.items():
            fits = tensor.shape and tensor.shape[:-1] in (ids.shape, ids.shape[:-1])
            if fits and ids.ndim and not is_exact(tensor.dtype) and is_top_k(ids, tensor.load()):
                yield other

    def _as_consequence(self, finding: Finding) -> Finding:
        view = None if finding.role in (*OUTCOMES, *WEIGHTS, "input") else self.view(finding.name)
        if view is None or not self._token_count(view):
            return finding
        if not self._confined(view):
            if self.reached_activations:
                return finding
            # Nothing has mixed tokens since the flip, as far as the dump shows.
            self.misrouted.add(finding.name)
            flipped = listing("token", sorted(self.tokens[self._token_count(view)]))
            return replace(
                finding, fix=f"A tie flipped {flipped}, which does not explain the rest."
            )
        self.reached_activations = True
        message = f"It differs only in the tokens that flipped in {self.first}."
        return replace(finding, ok=True, cause="tie_flip", message=message, fix="")

    def _token_count(self, view: Suspect) -> int:
        """How many tokens the tensor's leading axes hold, if they are those of a flip."""
        counts = accumulate(view.evidence.reference.shape, mul)
        return next((count for count in counts if count in self.tokens), 0)

    def _confined(self, view: Suspect) -> bool:
        """Whether the tensor is right in all but the flipped tokens."""
        if not (count := self._token_count(view)):
            return False
        stick, tokens = view.evidence.stick, list(self.tokens[count])
        mended = view.actual.reshape(count, -1).copy()
        mended[tokens] = view.expected.reshape(count, -1)[tokens]
        return view.evidence.fits(stick.measure_whole(mended.reshape(stick.shape)))
