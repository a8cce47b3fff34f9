"""Which layer spoilt a gradient."""

from __future__ import annotations

from simmesh.layout import ProcessMesh
from simmesh.tensor import Tensor
from simmesh.training.judge import Judge
from simmesh.training.pairs import Pair
from simmesh.training.replay import Replay
from simmesh.training.watching import Passes


def culprit(
    parallel: Passes, replay: Replay, wrong_owners: set[str], mesh: ProcessMesh, may_turn: bool
) -> str | None:
    """The first layer that was handed the right gradient, and made a wrong one of it."""
    runs = [parallel, replay.reference, *filter(None, [replay.twin])]
    if len({tuple(call.layer for call in passes.calls) for passes in runs}) > 1:
        return None

    def agree(*tensors: list[Tensor]) -> bool:
        for ours, theirs, *twin in zip(*tensors, strict=False):
            if ours.retains_grad and ours.grad is not None and theirs.grad is not None:
                pair = Pair("grad", "", "activation_gradient", ours.grad.value, theirs.grad.value)
                twins = {"grad": twin[0].grad.value} if twin and twin[0].grad is not None else {}
                if not Judge([pair], mesh, may_turn).findings(replay.precision, [twins])[0].ok:
                    return False
        return True

    for calls in reversed(list(zip(*(passes.calls for passes in runs), strict=True))):
        if agree(*(call.outputs for call in calls)) and (
            calls[0].layer in wrong_owners or not agree(*(call.inputs for call in calls))
        ):
            return str(calls[0].layer)
    return None
