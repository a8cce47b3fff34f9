"""Find the parameters in an optimizer's own copy of them, by value.

Mixed precision steps float32 copies, and ZeRO a slice of many parameters laid end to end. The real
gradient is that of the copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simmesh.formats.stored import Array

_PROBE = 8  # so many values in a row are no coincidence
_STRAYS = 4  # stretches that are neither parameter nor padding, before the search is given up


Moment = tuple[Array, list[Array]]  # the copy and the parameters at one time, all flattened


class Segment(NamedTuple):
    """`length` elements from `at` in the copy are those from `start` in the flat parameter."""

    at: int
    length: int
    parameter: int
    start: int


def locate(before: Moment, after: Moment, earlier: Sequence[Segment] = ()) -> list[Segment]:
    """The stretches of a copy that are parameters. Padding, and what is in doubt, is left out.

    A step tells weights apart that begin equal, as norm gains do. But the script may copy its
    result back wrongly, so a match counts for more if it held before the step too.

    earlier: what was found in the optimizer's other tensors.
    """
    (old, parameters), new = before, after[0]

    def held_before(segment: Segment) -> bool:
        at, length, index, start = segment
        piece = old[at : at + length].astype(parameters[index].dtype)
        return _common(piece, parameters[index][start:]) == length

    late = _segments(*after, earlier)
    early = [
        s for s in _segments(*before, earlier) if np.any(old[s.at : s.at + s.length] != old[s.at])
    ]
    found: list[Segment] = []
    for segment in (*filter(held_before, late), *early, *late):
        if all(_apart(segment, other) for other in found):
            found.append(segment)
    found = _with_neighbours(sorted(found), *after)
    return _with_neighbours(found, np.where(old == new, np.nan, old), parameters)  # not in padding


def _apart(a: Segment, b: Segment) -> bool:
    return a.at + a.length <= b.at or b.at + b.length <= a.at


def _in_each_dtype(copy: Array, parameters: list[Array]) -> dict[np.dtype, Array]:
    return {dtype: copy.astype(dtype, copy=False) for dtype in {p.dtype for p in parameters}}


def _segments(copy: Array, parameters: list[Array], earlier: Sequence[Segment]) -> list[Segment]:
    copies = _in_each_dtype(copy, parameters)
    found: list[Segment] = []
    at = strays = 0
    while at < copy.size and strays < _STRAYS:
        if segment := _telling_segment(copies, at, parameters, [*earlier, *found]):
            found.append(segment)
            at, strays = at + segment.length, 0
        else:
            run = _common(copy[at:], np.broadcast_to(copy[at], copy.size - at))
            at, strays = at + max(run, 1), strays + bool(run <= 1 and copy[at])
    return found


def _common(a: Array, b: Array) -> int:
    """The length of the two arrays' common beginning."""
    same = a[: b.size] == b[: a.size]
    return same.size if same.all() else int(same.argmin())


def _telling_segment(
    copies: dict[np.dtype, Array], at: int, parameters: list[Array], known: list[Segment]
) -> Segment | None:
    """The longest match at `at`. Of equals, that next to the last one, as q and k gains may be."""
    matches, last = [], known[-1].parameter if known else -1
    taken = {(segment.parameter, segment.start) for segment in known}
    for index in sorted(range(len(parameters)), key=lambda index: abs(index - last - 0.6)):
        parameter = parameters[index]
        rest = copies[parameter.dtype][at:]
        starts = np.flatnonzero(parameter == rest[0])
        for k in range(1, min(_PROBE, rest.size)):
            beyond = starts + k >= parameter.size
            starts = starts[beyond | (parameter.take(starts + k, mode="clip") == rest[k])]
        for start in map(int, starts[:_PROBE]):
            if (index, start) in taken:
                continue
            length = _common(rest, parameter[start:])
            if np.any(rest[:length] != rest[0]) and length >= 8 * _PROBE:
                return Segment(at, length, index, start)
            # A short stretch must have a reason to begin and to end where it does.
            cut = length >= _PROBE and np.any(rest[:length] != rest[0])
            if cut or start + length == parameter.size or length == rest.size:
                matches.append(Segment(at, length, index, start))
    longest = max((match.length for match in matches), default=0)
    best = [match for match in matches if match.length == longest]
    if not best:
        return None
    values = parameters[best[0].parameter][best[0].start :][:longest]
    telling = np.any(values != values[0]) or (len(best) == 1 and values[0] != 0)  # 0 is padding
    return best[0] if telling else None


def _with_neighbours(found: list[Segment], copy: Array, parameters: list[Array]) -> list[Segment]:
    """Norm gains and zero biases look alike, but lie next to their neighbours in the model."""
    if not found:
        return found
    copies, size = _in_each_dtype(copy, parameters), copy.size
    onward = -1 if found[-1].parameter < found[0].parameter else 1
    taken = {segment.parameter for segment in found}

    def fill(index: int, begin: int, end: int, direction: int) -> list[Segment]:
        """Lay parameters from `index` on into the gap, from its beginning or from its end."""
        index += onward * direction
        if begin >= end or index in taken or not 0 <= index < len(parameters):
            return []
        parameter = parameters[index]
        length = min(parameter.size, end - begin)
        at, start = (begin, 0) if direction > 0 else (end - length, parameter.size - length)
        if _common(copies[parameter.dtype][at : at + length], parameter[start:]) < length:
            return []
        taken.add(index)
        rest = (begin + length, end) if direction > 0 else (begin, end - length)
        return [Segment(at, length, index, start), *fill(index, *rest, direction)]

    filled = fill(found[0].parameter, 0, found[0].at, -1)
    for segment, end in zip(found, [*(each.at for each in found[1:]), size], strict=True):
        filled += [segment, *fill(segment.parameter, segment.at + segment.length, end, 1)]
    return sorted(filled)
