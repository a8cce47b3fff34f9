"""When no cause fits: say where the error sits, and what is odd about it."""

import numpy as np

from simmesh.compare.diagnoses.cause import Cause, spell_rows
from simmesh.compare.evidence import Suspect
from simmesh.compare.finding import listing
from simmesh.formats.precision import precision_of


def unexplained(suspect: Suspect) -> Cause:
    actual, expected, row = suspect.actual, suspect.expected, suspect.worst_row
    if expected.size == 1:
        return Cause("unexplained", f"It is {_show(actual)}; the reference is {_show(expected)}.")
    if suspect.evidence.subject.role == "update" and not actual.any():
        return Cause("unexplained", "It did not change at all, and the reference's did.")
    ours, theirs = (side[row].astype(np.complex128) for side in (actual, expected))
    gaps = np.where(ours == theirs, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf))
    gaps[np.isnan(ours) & np.isnan(theirs)] = 0
    at = (*row, gaps.argmax())
    index = np.unravel_index(np.ravel_multi_index(at, actual.shape), suspect.evidence.stick.shape)
    place, lead = _at_shard_edges(suspect)
    return Cause(
        "unexplained",
        f"{spell_rows(suspect, suspect.wrong_rows)} differ{place}. At {list(map(int, index))} it "
        f"is {_show(actual[at])} and the reference is {_show(expected[at])}.",
        lead or _hint(suspect),
    )


def _show(value: object) -> str:
    number = np.asarray(value).item()
    return f"{number:.8g}" if isinstance(number, float | complex) else str(number)


def _at_shard_edges(suspect: Suspect) -> tuple[str, str]:
    """Where the wrong rows lie in their shards, if all lie alike, and what that suggests."""
    layout, wrong = suspect.tiling.layout, suspect.wrong_rows
    if layout is None or wrong.all() or len(layout.shape) < 2:
        return "", ""
    for axis, splits in enumerate(layout.splits[:-1]):
        cuts = [block.axes[axis] for block in suspect.tiling.blocks]
        shards = sorted(
            {(c.start, c.stop) for c in cuts if isinstance(c, slice) and c.stop > c.start}
        )
        found = np.flatnonzero(wrong.any(tuple(a for a in range(wrong.ndim) if a != axis))).tolist()
        hit = [(start, stop) for start, stop in shards if any(start <= i < stop for i in found)]
        if len(shards) < 2 or len(hit) < len(shards) - 1:
            continue
        dims = " x ".join(suspect.evidence.mesh.dim_names[split.mesh_dim] for split in splits)
        spared = {shards[0]: " but the first", shards[-1]: " but the last"}
        but = "".join(spared.get(shard, " but one") for shard in shards if shard not in hit)
        count = len(found) // len(hit)
        edges = {
            "last": [i for _, stop in hit for i in range(stop - count, stop)],
            "first": [i for start, _ in hit for i in range(start, start + count)],
        }
        if found == edges["first"] and count == hit[0][1] - hit[0][0]:
            place = f": all of each {dims} shard{but}, along axis {axis}"
            return place, "Look for an offset, a position or a mask that ignores the rank."
        for edge, indices in edges.items():
            if found == indices and (len(hit) > 1 or wrong.sum() > 1 or not but):
                what = "token" if suspect.evidence.subject.role == "activation" else "row"
                which = what if count == 1 else f"{count} {what}s"
                place = f": the {edge} {which} of each {dims} shard{but}, along axis {axis}"
                return place, "Look for a shift or a halo that does not cross to the next rank."
    return "", ""


def _hint(suspect: Suspect) -> str:
    """A lead to follow. It falls short of a cause, as the data does not prove it."""
    evidence, actual, errors = suspect.evidence, suspect.actual, suspect.errors
    if not actual[suspect.worst_row].any() and not actual.any():
        return "It is all zeros: look for a cut in the autograd graph, or a buffer never filled."
    if evidence.stick.exact:
        return ""
    if _same_in_every_row(suspect):
        return "Every row is off by the same vector, as by a bias: dump the biases to see."
    if len(suspect.wrong_ranks) < len(errors.by_rank):
        return f"Look at what sets {listing('rank', suspect.wrong_ranks)} apart."
    tf32 = precision_of("tf32").eps
    even = errors.worst < 4 * errors.typical and tf32 / 16 < errors.whole < tf32
    if even and evidence.precision.name == "float32" and evidence.subject.forward:
        return (
            "TF32 matmuls are off by about this much: if they are on, turn them off in both runs."
        )
    return ""


def _same_in_every_row(suspect: Suspect) -> bool:
    """Going by some 64 of the rows."""
    stick, rows = suspect.evidence.stick, suspect.errors.rows
    if rows.size < 4 or suspect.actual.shape[-1] < 2:
        return False
    some = np.unravel_index(np.arange(0, rows.size, max(1, rows.size // 64)), rows.shape)
    excess = np.subtract(*stick.tame(suspect.actual[some], suspect.expected[some]))
    return bool(np.linalg.norm(excess - excess.mean(axis=0)) < np.linalg.norm(excess) / 3)
