"""Parameter groups: which of an optimizer's settings each parameter has for itself."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from simmesh.tensor.tensor import Tensor

Group = Mapping[str, Any]
Parameters = Tensor | Iterable[Tensor] | Iterable[Group]


def by_parameter(given: Parameters, options: Iterable[str]) -> dict[Tensor, Group]:
    """Each parameter's group. A plain list of parameters is one group that sets nothing."""
    items: list[Any] = [given] if isinstance(given, Tensor | Mapping) else list(given or ())
    groups = items if all(isinstance(item, Mapping) for item in items) else [{"params": items}]
    found: dict[Tensor, Group] = {}
    for group in groups:
        _check(group, ["params", "learning_rate", "grad_clip", *options])
        members = group["params"]
        for parameter in [members] if isinstance(members, Tensor) else members:
            if not isinstance(parameter, Tensor) or not parameter.is_parameter:
                raise ValueError(
                    f"cannot optimize {parameter!r}: a parameter is a tensor made with "
                    "requires_grad=True, not the result of an op or of sm.reshard"
                )
            if found.setdefault(parameter, group) is not group:
                raise ValueError(f"{parameter.name}, {parameter}, is in two groups: keep it in one")
    if not found:
        raise ValueError("the optimizer got no parameters")
    return found


def _check(group: Group, known: list[str]) -> None:
    if "params" not in group or any(key not in known for key in group):
        raise ValueError(
            f'a parameter group has the keys {list(group)}, but needs "params", and may have '
            f"only {', '.join(known[1:])} besides"
        )
    factor = group.get("learning_rate", 1)
    if not isinstance(factor, Real) or not float(factor) >= 0:
        raise ValueError(
            f"a group's learning_rate is a factor on the optimizer's, of 0 or more, not {factor!r}"
        )
