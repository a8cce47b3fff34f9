"""Batches, arguments and results are tensors nested in tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

_CONTAINERS = (tuple, list, Mapping)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting, with `function` applied to all that is not a container."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, value) for value in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, with the keys and indices that lead to it joined by dots."""
    if isinstance(tree, _CONTAINERS):
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_leaves(value, dotted(name, key))
    else:
        yield name, tree


def dotted(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
