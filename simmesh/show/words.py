"""Numbers, lists and names, as every picture words them."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def elide(items: Sequence[Item], most: int) -> list[Item | None]:
    """At most `most` entries: the first few, None for those left out, and the last."""
    if len(items) <= most:
        return list(items)
    return [*items[: most - 2], None, items[-1]]


def joined(items: Sequence[object], separator: str = ", ", most: int = 6) -> str:
    return separator.join("..." if item is None else str(item) for item in elide(items, most))


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def in_bytes(number: float) -> str:
    """Exact while a reader can check it by hand, and rounded beyond."""
    if number < 100_000:
        return counted(round(number), "byte")
    for unit in ("kB", "MB", "GB", "TB", "PB"):
        number /= 1000
        if number < 999.5:
            return f"{number:.3g} {unit}"
    return f"{number * 1e15:.2e} bytes"


def as_slices(runs: Iterable[range]) -> str:
    """`0:2`, or `0:2 4:6` for two runs."""
    return joined([f"{run.start}:{run.stop}" for run in runs], " ", 4) or "0:0"


def printable(text: str) -> str:
    """Control characters spelled out: names come from users' files."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    """A long name without its middle, since both of its ends tell where it is from."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[1 - most // 2 :]}"
