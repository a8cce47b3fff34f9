"""Name the tensors in an unpickled structure, wherever they sit. Keys and positions join with dots.

A Python number in a dict or a list is a result, such as `loss.item()`. In an object's attributes it
is a setting, such as `args.rank`, and rightly differs between runs: there only tensors are read.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from simmesh.formats.keys import keyed
from simmesh.formats.limits import NAME, NESTING, Budget
from simmesh.formats.stored import UNNAMED, DumpError, Entries, Skipped, Stored, in_memory
from simmesh.formats.unpickle import SET, Inert

# Turns a stack's way of pickling a tensor into a Stored, or a Skipped. Whatever else it returns is
# searched further, and most often that is its argument.
Convert = Callable[[Any], Any]

# A whole nn.Module's tensors get the names of its state_dict.
_UNSPOKEN = {"_modules", "_parameters", "_buffers"}


class _Branch(NamedTuple):
    """The parts of a container that lead to an entry. Shared containers share their branch."""

    parts: list[tuple[str, "_Branch | Stored | Skipped"]]
    entries: int
    depth: int
    settings: bool  # whether it has a number or an object that was passed over


_NOTHING, _SETTING = _Branch([], 0, 0, False), _Branch([], 0, 0, True)
_UNORDERED = Skipped("a set, whose tensors have no order to name them by")
_Found = _Branch | Stored | Skipped


def named_entries(root: Any, convert: Convert, budget: Budget, name: str = "") -> Entries:
    """Every tensor and number under `root`, whose own name is `name`, and what was skipped."""
    entries: Entries = {}
    for key, entry in _flatten(_Search(convert, budget).visit(root, 0, False), name):
        if isinstance(entries.get(key), Stored):
            if isinstance(entry, Stored):
                raise DumpError(f"two of its tensors are both named {key!r}: rename one")
        else:
            entries[key] = entry
    return entries


def _flatten(root: _Found, name: str) -> Iterator[tuple[str, Stored | Skipped]]:
    pending = [(name, root)]
    while pending:
        name, found = pending.pop()
        NAME.require(len(name))
        if isinstance(found, _Branch):
            for key, part in reversed(found.parts):
                NAME.require(len(key))
                pending.append((f"{name}.{key}" if name and key else name or key, part))
        else:
            yield name or UNNAMED, found


class _Search:
    """Each container is searched once, so that sharing cannot multiply the work."""

    def __init__(self, convert: Convert, budget: Budget) -> None:
        self.convert, self.budget = convert, budget
        # With the node itself, to keep its id taken.
        self.seen: dict[tuple[int, bool], tuple[Any, _Found]] = {}

    def visit(self, node: Any, depth: int, in_object: bool) -> _Found:
        if isinstance(node, int | float):
            return _numbers(node, in_object)
        if not node or not isinstance(node, dict | list | tuple | Inert):
            return node if isinstance(node, Stored | Skipped) else _NOTHING
        key = id(node), in_object
        if key in self.seen:
            found = self.seen[key][1]
            if isinstance(found, _Branch):
                NESTING.require(depth + found.depth)
                self.budget.spend_entries(found.entries)
            return found
        NESTING.require(depth + 1)
        self.seen[key] = node, _NOTHING  # what a way back to here finds
        found = self._search(node, depth, in_object)
        self.seen[key] = node, found
        return found

    def _search(self, node: Any, depth: int, in_object: bool) -> _Found:
        if in_object and isinstance(node, Inert) and node.name == "numpy.scalar":
            return _SETTING
        try:
            meant = self.convert(node)
        except DumpError:
            raise
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError):
            return Skipped("a tensor in a form that simmesh does not know")
        if meant is not node:
            return self.visit(meant, depth + 1, in_object)
        if isinstance(node, Inert):
            return self._object(node, depth, in_object)
        if not isinstance(node, dict) and all(isinstance(item, int | float) for item in node):
            return _numbers(node, in_object)
        self.budget.spend_entries(len(node))
        return _branch(
            [
                (key, self.visit(part, depth + 1, in_object))
                for key, part in keyed(node, self.budget)
            ]
        )

    def _object(self, node: Inert, depth: int, in_object: bool) -> _Found:
        if node.args is None:  # a class, a function or a dtype
            return _NOTHING
        if node.name == SET:
            found = self.visit([node.args, node.items], depth, True)
            return _UNORDERED if isinstance(found, _Branch) and found.entries else _NOTHING
        parts = [
            ("" if key in _UNSPOKEN else key, self.visit(part, depth + 1, inside))
            for key, (part, inside) in self._parts_of(node, in_object).items()
        ]
        found = _branch(parts)
        if found.entries and not found.settings:
            return found
        if in_object:
            return found._replace(settings=True)
        what = "the settings in an object" if found.entries else "an object without tensors,"
        return _branch([*parts, ("", Skipped(f"{what} of the class {node.name}"))])

    def _parts_of(self, node: Inert, in_object: bool) -> dict[str, tuple[Any, bool]]:
        """An object's items, attributes and arguments, and whether numbers in each are settings.

        Each part counts once: transformers' outputs hold a tensor in all three ways.
        """
        state = node.attributes or node.state
        state = state if isinstance(state, dict | list | tuple) else [state]
        items, args = node.items or (), node.args
        self.budget.spend_entries(len(items) + len(state) + len(args))
        named = {key: (part, in_object) for key, part in keyed(items, self.budget)}
        for key, part in keyed(state, self.budget):
            if part is not None and not (key in named and named[key][0] is part):
                named[f"state.{key}" if key in named else key] = part, True
        held = {id(part) for part, _ in named.values()}
        for key, part in keyed(args, self.budget):
            if id(part) not in held:
                named[f"args.{key}" if key in named else key] = part, True
        return named


def _branch(parts: list[tuple[str, _Found]]) -> _Branch:
    branches = [part for _, part in parts if isinstance(part, _Branch)]
    return _Branch(
        [(key, part) for key, part in parts if not isinstance(part, _Branch) or part.entries],
        len(parts) - len(branches) + sum(branch.entries for branch in branches),
        1 + max((branch.depth for branch in branches), default=0),
        any(branch.settings for branch in branches),
    )


def _numbers(numbers: Any, in_object: bool) -> _Found:
    if in_object:
        return _SETTING
    array = np.array(numbers)
    return Skipped("an integer of over 64 bits") if array.dtype == object else in_memory(array)
