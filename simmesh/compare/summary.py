"""What the findings of a run say when they are read together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from simmesh.compare.finding import Finding
from simmesh.compare.limits import JUMP, TWIN_BULK
from simmesh.compare.roles import GRADIENTS, OUTCOMES, WEIGHTS, stem
from simmesh.formats.precision import precision_of


def and_more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def notes_on(findings: Sequence[Finding], notes: Mapping[str, str]) -> list[str]:
    """One line for all the tensors that passed with the same note."""
    groups: dict[str, list[str]] = {}
    for finding in findings:
        if finding.ok and notes.get(finding.name):
            groups.setdefault(notes[finding.name], []).append(finding.name)
    return [f"{and_more(names)}: {note}." for note, names in groups.items()]


def blame_a_cast(findings: list[Finding], narrowed: Mapping[str, tuple[str, str]]) -> list[Finding]:
    """A tensor that the ranks hold in a narrower dtype is the cause if all else was exact.

    `narrowed` has all such tensors, each with the reference's dtype and the ranks'.
    """
    trouble = next((n for n, f in enumerate(findings) if f.cause or f.undecided), 0)
    cast = [
        n
        for n, finding in enumerate(findings[:trouble])
        if finding.name in narrowed and finding.error
    ]
    exact = sum(finding.matches and not finding.error for finding in findings[:trouble])
    vague = findings and findings[trouble].cause in (None, "unexplained", "tie_flip")
    if not cast or not vague or exact <= 2 * len(cast):
        return findings
    finding = findings[cast[0]]
    wide, narrow = narrowed[finding.name]
    findings[cast[0]] = replace(
        finding,
        ok=False,
        cause="narrowed",
        ranks=tuple(finding.rank_errors),
        message=f"The reference has it in {wide} and the ranks in {narrow}, which moves it by "
        f"{finding.error:.2g}. After it, {findings[trouble].name} differs.",
        fix=f"Keep it in {wide}, or cast it in the reference too.",
    )
    return findings


def doubt_narrow_sums(
    findings: list[Finding], narrowed: Mapping[str, tuple[str, str]]
) -> list[Finding]:
    """Gradients alone are narrower on the ranks, and further off than rounding them once is."""
    others = [finding for finding in findings if finding.role not in OUTCOMES and finding.matches]
    if not others or any(finding.name in narrowed for finding in others):
        return findings
    forward = [finding.error for finding in others if finding.role == "activation"]
    for place, finding in enumerate(findings):
        wide, narrow = narrowed.get(finding.name, ("", ""))
        casts = finding.error / (precision_of(narrow).eps / 4) if narrow else 0
        if finding.role == "gradient" and casts > TWIN_BULK:
            message = (
                f"The reference has it in {wide} and the ranks in {narrow}, and it is off by "
                f"{finding.error:.2g}, several times what one cast does."
            )
            found = replace(finding, message=message, fix=f"Sum it in {wide} on the ranks too.")
            findings[place] = replace(found, undecided=True)
            if (
                forward and not any(forward) and casts > JUMP
            ):  # so the error is not the forward pass's
                ranks = tuple(finding.rank_errors)
                findings[place] = replace(
                    found, ok=False, undecided=False, cause="narrowed", ranks=ranks
                )
    return findings


def with_extent(findings: list[Finding]) -> list[Finding]:
    """A first mismatch in a gradient says which others are wrong, since that locates the bug."""
    at = next((place for place, finding in enumerate(findings) if not finding.ok), None)
    if at is None or findings[at].role not in GRADIENTS or findings[at].cause != "unexplained":
        return findings
    step = [f for f in findings if f.step == findings[at].step and f.rank_errors]
    forward = [f for f in step if f.role not in (*GRADIENTS, *OUTCOMES, *WEIGHTS, "input")]
    gradients = [finding for finding in step if finding.role == "gradient"]
    if not forward or not gradients:
        return findings
    wrong = [finding for finding in gradients if not finding.ok]
    extent = f"{len(wrong)} of {len(gradients)} gradients are wrong"
    if len(wrong) == len(gradients):
        extent = "every gradient is wrong: look at the loss, and at how the ranks weigh it"
    elif layer := _last_right_layer(gradients, [finding.name for finding in forward]):
        extent = f"every gradient upstream of {layer} is wrong: look at its backward pass"
    message = f"{findings[at].message} The forward pass is right, and {extent}."
    findings[at] = replace(findings[at], message=message)
    return findings


def _last_right_layer(gradients: Sequence[Finding], outputs: Sequence[str]) -> str | None:
    """The outermost layer at which the backward pass turns from all right to all wrong."""
    places: dict[str, int] = {}
    for place, name in enumerate(outputs):
        layer = stem(name)
        while layer := layer.rpartition(".")[0]:
            places.setdefault(layer, place)

    def place_of(finding: Finding) -> int:
        layer = stem(finding.name)
        while layer and layer not in places:
            layer = layer.rpartition(".")[0]
        return places.get(layer, -1)

    placed = sorted((f for f in gradients if place_of(f) >= 0), key=place_of)
    wrong = sum(not finding.ok for finding in placed)
    if not 0 < wrong < len(placed) or any(finding.ok for finding in placed[:wrong]):
        return None
    upstream, right = (stem(finding.name).split(".") for finding in placed[wrong - 1 : wrong + 1])
    shared = next((n for n, (a, b) in enumerate(zip(upstream, right, strict=False)) if a != b), 0)
    return ".".join(right[: shared + 1])
