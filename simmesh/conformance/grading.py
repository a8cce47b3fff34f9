"""Grade another stack's answers. Where several answers are right, each of them passes."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from simmesh.compare.evidence import Evidence
from simmesh.compare.tiling import tile_by_rule
from simmesh.compare.verdict import Context, Finding, compare
from simmesh.conformance.encoding import FORMAT, Json, decode
from simmesh.conformance.vectors import chosen_kinds
from simmesh.formats.precision import is_exact, lowest, precision_of
from simmesh.formats.stored import Array, checked_text
from simmesh.layout import Layout, ProcessMesh
from simmesh.moe import why_illegal


def grade_answers(
    vectors: str | os.PathLike[str], answers: str | os.PathLike[str], kinds: Collection[str] = ()
) -> list[Finding]:
    """A finding for each case of these kinds, or of all. A case without an answer fails."""
    questions, given = _read(Path(vectors), "cases", list), _read(Path(answers), "answers", dict)
    if "seed" in given and given["seed"] != questions.get("seed"):
        raise ValueError(
            f"{answers}: it answers seed {given['seed']}, but {vectors} has seed "
            f"{questions.get('seed')}: export the vectors with that --seed"
        )
    wanted = chosen_kinds(kinds)
    try:
        known = {c["id"]: (checked_text(c["kind"]), decode(c)) for c in questions["cases"]}
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{vectors}: a case is damaged ({error}): export it again") from None
    for stranger in given["answers"].keys() - known.keys():
        raise ValueError(f"{answers}: {vectors} has no case {stranger!r}: correct the id")
    cases = {name: case for name, (kind, case) in known.items() if kind in wanted}
    if not cases.keys() & given["answers"].keys():
        raise ValueError(f"{answers}: it answers none of the cases to grade")
    findings = []
    for name, case in cases.items():
        try:
            findings.append(_grade(case, decode(given["answers"].get(name))))
        except ValueError as error:
            raise ValueError(f"{answers}: {name}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{vectors}: {name} is damaged ({error}): export it again") from None
    return findings


def _read(path: Path, key: str, kind: type) -> Json:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: it is not JSON, or is truncated: {error}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(
            f"{path}: it has format {version}; this simmesh reads {FORMAT}: upgrade it"
        )
    if version not in range(1, FORMAT + 1) or not isinstance(document.get(key), kind):
        raise ValueError(f'{path}: expected an object with "format": {FORMAT} and "{key}"')
    return dict(document)


def _grade(case: Json, answer: Any) -> Finding:
    if answer is None:
        return Finding(case["id"], False, cause="missing", message="It has no answer.")
    _require_form(answer, case["expected"], "the answer")
    return replace(_GRADERS[case["kind"]](case["input"], case["expected"], answer), name=case["id"])


def _require_form(answer: Any, expected: Any, where: str) -> None:
    if not isinstance(expected, dict):
        if not isinstance(answer, np.ndarray):
            raise ValueError(
                f'{where} must be an array: {{"dtype": ..., "shape": ..., "values": ...}}'
            )
    elif not isinstance(answer, dict) or answer.keys() != expected.keys():
        raise ValueError(f"{where} must be an object with the keys {', '.join(expected)}")
    else:
        for key in expected:
            _require_form(answer[key], expected[key], repr(key))


def _grade_locals(given: Json, expected: Json, answer: Json) -> Finding:
    """The pieces must follow the split rule. Partial terms may be any that reduce to the value."""
    mesh, placements = ProcessMesh(given["mesh"]), given.get("dst") or given["placements"]
    ours, theirs = ({int(r): a for r, a in side["locals"].items()} for side in (expected, answer))
    layout = Layout(mesh, placements, given.get("shape") or given["array"].shape)
    if any(layout.local_shape(rank) != ours[rank].shape for rank in mesh.ranks):
        raise TypeError("its pieces are not of its layout")
    whole = _whole(layout, ours)
    finding = compare(
        "it", whole, theirs, mesh, placements, Context(tolerance=None if layout.partials else 0)
    )
    odd = tuple(rank for rank in sorted(ours) if ours[rank].shape != theirs[rank].shape)
    if finding.ok and odd:
        has, wants = theirs[odd[0]].shape, ours[odd[0]].shape
        message = f"Rank {odd[0]} holds {has}, and the split rule gives it {wants}."
        return Finding("", False, finding.placements, cause="shape", ranks=odd, message=message)
    return replace(finding, fix="")


def _whole(layout: Layout, pieces: dict[int, Array]) -> Array:
    blank = np.zeros(layout.shape, np.float32)
    return Evidence("", blank, pieces, layout.mesh, Context()).assemble(tile_by_rule(layout))


def _grade_routing(given: Json, expected: Json, answer: Json) -> Finding:
    reason = why_illegal(given["op"], answer["output"], **given["args"])
    if reason is None:
        return Finding("", True, error=0.0)
    return Finding("", False, cause="illegal", message=f"{given['op']}: {reason}.")


def _grade_floats(given: Json, expected: Json, answer: Json) -> Finding:
    """The first wrong tensor, at the lowest precision of the answer's."""
    floats = [array.dtype for array in answer.values() if not is_exact(array.dtype)]
    context = Context(lowest(map(precision_of, floats)).name, references=expected)
    findings = [
        compare(n, array, {0: answer[n]}, "ep=1", "R", context) for n, array in expected.items()
    ]
    wrong = next((finding for finding in findings if not finding.matches), None)
    if wrong is None:
        return replace(max(findings, key=lambda f: f.error / f.tolerance), placements=None)
    return replace(
        wrong,
        ok=False,
        undecided=False,
        cause=wrong.cause or "unexplained",
        placements=None,
        ranks=(),
        message=f"{wrong.name}: {wrong.message}",
        fix="",
    )


_GRADERS: dict[str, Callable[[Json, Json, Json], Finding]] = {
    "layout": _grade_locals,
    "reshard": _grade_locals,
    "routing": _grade_routing,
    "moe": _grade_floats,
    "gate": _grade_floats,
}
