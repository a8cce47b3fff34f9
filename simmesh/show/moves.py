"""A reshard, told step by step: the planner's steps with their groups, bytes and backward."""

from dataclasses import dataclass
from typing import Any

from simmesh.layout import Layout, P, R, format_placements
from simmesh.layout.planner import ReshardStep, elements_sent, plan
from simmesh.show.words import counted, in_bytes, joined

_WHAT_HAPPENS = {
    "slice": "Each rank keeps its piece of the copy that it has.",
    "make_partial": "Each rank turns the copy that it has into one term.",
    "all_gather": "Each rank sends its piece to the others of its group.",
    "all_to_all": "Each rank cuts its piece, and sends every other a different part.",
    "all_reduce": "The group combines its terms, and every rank gets the result.",
    "reduce_scatter": "The group combines its terms, and each rank gets one piece.",
}


@dataclass(frozen=True)
class Move:
    step: ReshardStep
    before: Layout
    after: Layout
    bytes: int

    @property
    def mesh_dim(self) -> str:
        return self.before.mesh.dim_names[self.step.mesh_dim]

    @property
    def groups(self) -> list[list[int]]:
        return self.before.mesh.groups(self.step.mesh_dim) if self.step.is_collective else []

    @property
    def backward(self) -> str:
        """The step that takes a gradient from `after` back to `before`."""
        return _undoing(self.after.reduced(), self.before)

    @property
    def backward_of_terms(self) -> str | None:
        """The same where the step made copies, and the gradient comes back as their terms."""
        if self.step.target != R:
            return None
        return _undoing(self.after.reduced().placing(self.step.mesh_dim, P), self.before)

    @property
    def title(self) -> str:
        return f"{self.step.kind} over {self.mesh_dim}: {self.step.source} -> {self.step.target}"

    def facts(self) -> dict[str, str]:
        backward = self.backward
        if self.backward_of_terms:
            backward = f"{self.backward_of_terms} if the gradient arrives as P, {backward} if as R"
        facts = {"does": _WHAT_HAPPENS[self.step.kind], "groups": self._groups_in_words()}
        facts["sends"] = in_bytes(self.bytes) if self.step.is_collective else "nothing"
        return {name: text for name, text in facts.items() if text} | {"backward": backward}

    def _groups_in_words(self) -> str:
        groups = self.groups
        listed = [f"[{joined(group, ' ', 5)}]" for group in groups]
        if len(groups) <= 4 and all(len(group) <= 5 for group in groups):
            return " ".join(listed)
        return f"{joined(listed, ' ', 3)}: {counted(len(groups), 'group')} of {len(groups[0]):,}"

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.step.kind,
            "mesh_dim": self.mesh_dim,
            "groups": self.groups,
            "bytes": self.bytes,
            "placements": format_placements(self.after.placements),
            "backward": self.backward,
            "backward_of_partial": self.backward_of_terms,
        }


def moves(source: Layout, target: Layout, itemsize: int) -> list[Move]:
    steps, before, found = plan(source, target), source, []
    for step in steps:
        after = target if step is steps[-1] else Layout(source.mesh, step.placements, source.shape)
        found.append(Move(step, before, after, elements_sent(step, before) * itemsize))
        before = after
    return found


def backward_moves(source: Layout, target: Layout, itemsize: int) -> list[Move]:
    """What `sm.reshard`'s backward does with a gradient that is laid out as the result is."""
    return moves(target.reduced(), source.reduced(), itemsize)


def in_short(route: list[Move]) -> str:
    """`all_gather over tp, slice over dp: 384 bytes`."""
    if not route:
        return "nothing moves"
    steps = ", ".join(f"{move.step.kind} over {move.mesh_dim}" for move in route)
    return f"{steps}: {in_bytes(sum(move.bytes for move in route))}"


def _undoing(gradient: Layout, before: Layout) -> str:
    return ", ".join(step.kind for step in plan(gradient, before.reduced())) or "nothing"
