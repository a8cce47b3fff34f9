"""What a file may ask of its reader. A few bytes can describe more than any memory holds."""

import json
import math
import re
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from simmesh.formats.stored import DumpError, Stored


class Limit(NamedTuple):
    """So many for any file, and more for each byte of it."""

    what: str
    base: int
    per_byte: float = 0
    most: float = math.inf

    def of(self, size: int) -> int:
        return int(min(self.base + self.per_byte * size, self.most))

    def passed(self, size: int = 0) -> DumpError:
        scope = f" for {size:,} bytes" if self.per_byte else ""
        return DumpError(f"it has over {self.of(size):,} {self.what}, which is the limit{scope}")

    def require(self, count: int, size: int = 0) -> None:
        if count > self.of(size):
            raise self.passed(size)


NESTING = Limit("levels of nesting", 100)
NAME = Limit("characters in a name", 2_000)
ENTRIES = Limit("entries", 20_000, 1, 1_000_000)
ELEMENTS = Limit("elements in its tensors", 2**25, 64)
UNPACKED = Limit("bytes in a compressed pickle", 2**25, 64)
OPERATIONS = Limit("pickle operations that build no tensor", 1_000_000)
HEADER = Limit("bytes in its header", 100_000_000)  # safetensors' own
JSON_VALUES = Limit("values in its header", 2_000_000, 1 / 64)


class Budget:
    """What a file of `size` bytes has used. All the pickles in one file draw on one budget."""

    def __init__(self, size: int) -> None:
        self.size = self.refunds_left = size
        self.operations_left = OPERATIONS.base
        self.entries_left = ENTRIES.of(size)

    def refund(self, operations: int) -> None:
        """Give back what it took to build a tensor: in all, an operation for each byte."""
        operations = min(operations, self.refunds_left)
        self.refunds_left -= operations
        self.operations_left += operations

    def spend_entries(self, count: int) -> None:
        self.entries_left -= count
        if self.entries_left < 0:
            raise ENTRIES.passed(self.size)


def require_elements(tensors: Iterable[Stored], size: int) -> None:
    """An empty tensor counts for its rows, since each still takes a turn of a loop."""
    ELEMENTS.require(sum(math.prod(takewhile(bool, tensor.shape)) for tensor in tensors), size)


def parse_json(text: str, size: int) -> Any:
    """The JSON in a file of `size` bytes. Its values are counted before any is built."""
    JSON_VALUES.require(sum(map(text.count, ",[{")), size)
    try:
        return json.loads(text)
    except RecursionError:
        raise NESTING.passed() from None


def parse_toml(text: str) -> dict[str, Any]:
    """A dotted key nests too, and tomllib takes memory by the square of its length."""
    import tomllib  # slow to import, and most commands need none

    part = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*"""
    if re.search(rf"^[ \t\[]*(?:{part}){{{NESTING.base}}}", text, re.MULTILINE):
        raise NESTING.passed()
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise NESTING.passed() from None
