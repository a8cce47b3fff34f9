"""Which of the user's lines is running."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

_OURS = str(Path(__file__).parents[1]) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_FRAMEWORKS = {"torch", "paddle"}


def frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From this frame outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


@cache
def distance(file: str) -> int:
    """0 for the user's own code, 1 for a library, 2 for a framework, Python or simmesh."""
    parts = Path(file).parts
    installed = next((i for i, part in enumerate(parts) if part.endswith("-packages")), None)
    if file.startswith((_OURS, "<frozen", "<string>")):
        return 2
    if installed is None:
        return 2 if file.startswith(_STANDARD) else 0
    return 2 if parts[installed + 1] in _FRAMEWORKS else 1


def user_line(frame: FrameType | None = None) -> str | None:
    """The innermost `file.py:line` of the user's code, or failing that of a library."""
    library = None
    for each in frames(frame or sys._getframe()):
        how_far = distance(each.f_code.co_filename)
        if how_far == 0:
            return _spell(each)
        if how_far == 1:
            library = library or each
    return library and _spell(library)


def _spell(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
