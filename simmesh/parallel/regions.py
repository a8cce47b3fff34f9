"""What the plans of enclosing layers tell those inside, so that no collective is made twice."""

from __future__ import annotations

from typing import Any

from simmesh.moe import MoELayer
from simmesh.tensor import context

# The axis along which a row-parallel output will be split, so that it can be reduce-scattered.
SEQUENCE_AXIS = "sequence axis"
# The input was all-gathered, and that step's backward will reduce the input's gradient.
GATHERED = "gathered"


def tell(topic: str, mesh_dim: str, value: Any) -> None:
    """Leave a note for the rest of the current layer's call."""
    context.current().scopes[-1].notes[topic, mesh_dim] = value


def told(topic: str, mesh_dim: str) -> Any:
    """The innermost note on a topic, or None. None reach an expert, whose tokens are its own."""
    scopes = context.current().scopes
    for scope in reversed(scopes):
        if isinstance(scope.owner, MoELayer) and scope is not scopes[-1]:
            break
        if (topic, mesh_dim) in scope.notes:
            return scope.notes[topic, mesh_dim]
    return None


def shared_by_siblings() -> dict[object, Any]:
    """Notes that last as long as the call of the current layer's parent."""
    scopes = context.current().scopes
    return scopes[max(len(scopes) - 2, 0)].notes
