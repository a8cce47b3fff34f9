"""The keys of an unpickled dict, spelled as `str` would have spelled them."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from simmesh.formats.limits import NAME, NESTING, Budget
from simmesh.formats.unpickle import Inert, span_of


def keyed(container: Any, budget: Budget) -> Iterator[tuple[str, Any]]:
    """The parts of a dict by their keys, or those of a list or tuple by their positions."""
    if not isinstance(container, dict):
        return ((str(position), part) for position, part in enumerate(container))
    return ((_spell(key, n, budget), part) for n, (key, part) in enumerate(container.items()))


def _spell(key: str | Inert, position: int, budget: Budget) -> str:
    """A key without text of its own, like a parameter in `optimizer.state`, is its position."""
    match value := key if isinstance(key, str) else key.args:
        case str():
            return value
        case Inert(name="numpy.scalar"):
            return str(_scalar(value))
        case Inert(args=None | (int() | str(),)):  # a dtype, a class or an enum's member
            return _repr(value, budget)
        case Inert():
            return str(position)
    return _repr(value, budget)


def _repr(value: Any, budget: Budget, depth: int = 0) -> str:
    """Like `repr`, which a small tuple that holds another twice over can keep busy for ever."""
    NESTING.require(depth)
    too_long = NAME.base + 1  # refused later, if the name turns out to be a tensor's
    match value:
        case str() | bytes():
            return repr(value[:too_long])
        case int() | float() | None:
            return repr(value)
        case tuple():
            budget.spend_entries(len(value))
            parts = [_repr(part, budget, depth + 1) for part in value[:too_long]]
            return f"({', '.join(parts)}{',' * (len(parts) == 1)})"[:too_long]
        case Inert(name=name, args=None):
            return name
        case Inert(name="numpy.scalar"):
            return repr(_scalar(value))
        case Inert(name=name, args=args):
            return name.rpartition(".")[2] + _repr(args, budget, depth + 1).replace(",)", ")")
    return "..."


def _scalar(node: Inert) -> object:
    """The number or text in a NumPy scalar, such as a key that came out of `np.unique`."""
    described, data = node.args
    if isinstance(code := described.args[0], str) and re.fullmatch(r"[biufU][1-9]\d{0,2}", code):
        return np.frombuffer(span_of(data).head(4000), code, 1).item()
    return None
