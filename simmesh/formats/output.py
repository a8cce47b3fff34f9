"""The one way to write a file that the user asked for."""

import os
import shutil
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

__all__ = ["write_output"]

_REASONS: dict[type, str] = {
    IsADirectoryError: "it is a folder, so add a file name",
    NotADirectoryError: "part of it is a file, so choose another path",
}


def write_output(path: str | os.PathLike[str], content: str | Iterable[bytes]) -> None:
    """Write `content`, which is text or pieces of bytes, to `path`, and make its folders.

    A reader sees the old file or the whole new one, even if the writer dies. A symlink, FIFO or
    device is written through, and stays what it is. An `OSError` names `path` and the reason.
    """
    parts = [content.encode(errors="backslashreplace")] if isinstance(content, str) else content
    try:
        if os.fspath(path).endswith(os.sep):
            raise IsADirectoryError
        _write(Path(path), parts)
    except OSError as error:
        why = _REASONS.get(type(error), f"{error.strerror}, so choose another path")
        raise type(error)(f"cannot write {os.fspath(path)}: {why}") from None


def _write(path: Path, parts: Iterable[bytes]) -> None:
    target = Path(os.path.realpath(path))
    try:
        old = path.stat()
    except FileNotFoundError:
        target.parent.mkdir(parents=True, exist_ok=True)
        return _replace(target, parts)
    stream = _standard_stream(old)
    # Replacing a file would cut it off from its other names, and get round its permissions.
    alone = stat.S_ISREG(old.st_mode) and old.st_nlink == 1 and stream is None
    if alone and os.access(target, os.W_OK) and os.access(target.parent, os.W_OK):
        return _replace(target, parts)
    with open(path if stream is None else os.dup(stream), "wb") as file:
        file.writelines(parts)


def _standard_stream(file: os.stat_result) -> int | None:
    """The descriptor behind a name such as /dev/stdout. Opened anew, it would lose its place."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                if stream:
                    stream.flush()
                return descriptor
    return None


def _replace(target: Path, parts: Iterable[bytes]) -> None:
    draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
        with suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
