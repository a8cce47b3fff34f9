"""The collectives of a rank program. Each suspends its rank until the whole group has called it.

In all of them `dim` is a mesh dim's name, or None for the whole mesh.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from simmesh.comm.device import Array
from simmesh.dist.arguments import axis_of, needs_grad, peer_in, unwrap, whole_number, wrap
from simmesh.dist.rank import this_rank
from simmesh.dist.steps import Form, Meeting
from simmesh.layout.placement import REDUCE_TYPES
from simmesh.tensor import autograd, context
from simmesh.tensor.distarray import DistArray


def get_rank(dim: str | None = None) -> int:
    """This rank's position along `dim`; or with None, its number.

    >>> sm.spawn(lambda: (sm.dist.get_rank(), sm.dist.get_rank("tp")), "dp=2,tp=2")
    {0: (0, 0), 1: (1, 1), 2: (2, 0), 3: (3, 1)}
    """
    rank = this_rank("get_rank")
    return rank.number if dim is None else rank.group("get_rank", dim)[0].index(rank.position)


def get_world_size(dim: str | None = None) -> int:
    """How many ranks lie along `dim`; or with None, in the mesh."""
    return len(this_rank("get_world_size").group("get_world_size", dim)[0])


def all_reduce(x: Any, dim: str | None = None, op: str = "sum") -> Any:
    """Every rank along `dim` gets the total of their `x`. It has no gradient.

    op: "sum", "avg", "max", "min" or "prod". Terms are combined in order of position.

    >>> sm.spawn(lambda: sm.dist.all_reduce(np.array([1, sm.dist.get_rank()])), "dp=3")[0]
    array([3, 3])
    """
    array, form = _given("all_reduce", x)
    if op not in REDUCE_TYPES:
        raise ValueError(f"all_reduce has no op {op!r}: use one of {', '.join(REDUCE_TYPES)}")
    if op == "avg" and array.dtype.kind in "biu":
        raise ValueError(f"all_reduce cannot average {array.dtype}: cast it to a float")
    return wrap(_meet("all_reduce", dim, [array], op=op)[1][0], form)


def all_gather(x: Any, dim: str | None = None, axis: int = 0) -> Any:
    """Every rank along `dim` gets all their `x`, joined along `axis`. It has no gradient.

    Their lengths along that axis may differ. Scalars give a vector.

    >>> sm.spawn(lambda: sm.dist.all_gather(np.arange(sm.dist.get_rank())), "dp=4")[0]
    array([0, 0, 1, 0, 1, 2])
    """
    array, form = _given("all_gather", x)
    array = array if array.ndim else array.reshape(1)
    axis = axis_of("all_gather", array, axis)
    return wrap(_meet("all_gather", dim, [array], axis=axis)[1][0], form)


def reduce_scatter(x: Any, dim: str | None = None, axis: int = 0) -> Any:
    """Each rank along `dim` gets its piece of the sum of their `x`. It has no gradient.

    axis: the one that is cut, by the split rule.

    >>> sm.spawn(lambda: sm.dist.reduce_scatter(np.arange(3)), "dp=2")
    {0: array([0, 2]), 1: array([4])}
    """
    array, form = _given("reduce_scatter", x)
    axis = axis_of("reduce_scatter", array, axis)
    return wrap(_meet("reduce_scatter", dim, [array], axis=axis, op="sum")[1][0], form)


def broadcast(x: Any, src: int, dim: str | None = None) -> Any:
    """Every rank along `dim` gets the `x` of the one at position `src`. It has no gradient.

    The others pass something of the same shape and dtype, or None.

    >>> sm.spawn(lambda: sm.dist.broadcast(np.array([sm.dist.get_rank()]), 1), "dp=2")
    {0: array([1]), 1: array([1])}
    """
    rank = this_rank("broadcast")
    group, name = rank.group("broadcast", dim)
    src = peer_in("broadcast", "src", src, group, name)
    if x is None and group[src] != rank.position:
        meeting, (array,) = _meet("broadcast", dim, [], peer=src)
        return wrap(array, meeting.operations[src].form)
    array, form = unwrap("broadcast", x)
    return wrap(_meet("broadcast", dim, [array], peer=src, form=form)[1][0], form)


def barrier(dim: str | None = None) -> None:
    """Wait until every rank along `dim` has come here."""
    _meet("barrier", dim, [])


def shift(x: Any, dim: str | None = None, by: int = 1) -> Any:
    """Send `x` to this position plus `by` along `dim`, in a ring, and return what arrives.

    Its gradient shifts back.

    >>> sm.spawn(lambda: int(sm.dist.shift(sm.dist.get_rank())), "cp=3")
    {0: 2, 1: 0, 2: 1}
    """
    return _permute("shift", [x], dim, whole_number("shift", "by", by))[0]


def all_to_all(pieces: Sequence[Any], dim: str | None = None) -> list[Any]:
    """Send `pieces[j]` to position j along `dim`, and return what each position sent here.

    The pieces have one dtype, and any lengths. Their gradients go back by another all-to-all.

    >>> def trade():
    ...     rank = sm.dist.get_rank()
    ...     return sm.dist.all_to_all([np.full(1, rank), np.full(2, rank)])
    >>> sm.spawn(trade, "ep=2")[1]
    [array([0, 0]), array([1, 1])]
    """
    group, name = this_rank("all_to_all").group("all_to_all", dim)
    if not isinstance(pieces, list | tuple) or len(pieces) != len(group):
        given = len(pieces) if isinstance(pieces, list | tuple) else f"a {type(pieces).__name__}"
        raise ValueError(
            f"all_to_all takes a list of {len(group)} pieces, one for each position along "
            f"{name or 'the whole mesh'}, not {given}. Split first; a piece may be empty"
        )
    return _permute("all_to_all", pieces, dim)


def _given(call: str, x: Any) -> tuple[Array, Form]:
    this_rank(call)  # outside a rank program, that is the error to give
    return unwrap(call, x)


def _meet(
    kind: str, dim: str | None, arrays: list[Array], **fields: Any
) -> tuple[Meeting, list[Array]]:
    rank = this_rank(kind)
    group, name = rank.group(kind, dim)
    return rank.post(kind, arrays, group=group, dim=name, **fields).outcome()


def _permute(kind: str, given: Sequence[Any], dim: str | None, by: int | None = None) -> list[Any]:
    """A collective that only moves arrays, so that its gradient is the same move backwards."""
    rank = this_rank(kind)
    arrays, forms = zip(*[unwrap(kind, x, has_gradient=True) for x in given], strict=True)
    if len(dtypes := {array.dtype for array in arrays}) > 1:
        names = " and ".join(sorted(map(str, dtypes)))
        raise ValueError(f"{kind} got pieces of {names}: give all one dtype, the empty ones too")
    form: Form = "tensor" if "tensor" in forms else forms[0]
    parents = {n: x for n, x in enumerate(given) if needs_grad(x)}
    meeting, received = _meet(kind, dim, list(arrays), by=by, needs_grad=bool(parents))
    results = [wrap(array, form) for array in received]
    # What a rank gets may need a gradient even though what it gave does not.
    if form != "tensor" or not context.current().grad_enabled:
        return results
    if not parents and not any(operation.needs_grad for operation in meeting.operations):
        return results
    own = meeting.operations[meeting.operations[0].group.index(rank.position)]

    def backward(*grads: DistArray | None) -> list[DistArray]:
        terms = [
            np.zeros_like(array) if grad is None else grad.blocks.arrays[0]
            for grad, array in zip(grads, received, strict=True)
        ]
        back = None if by is None else -by
        _, found = _meet(kind, dim, terms, by=back, source=own.source, backward_of=meeting.number)
        return [DistArray.without_mesh(found[n]) for n in parents]

    node = autograd.Node(list(parents.values()), backward, len(results))
    for n, result in enumerate(results):
        result.come_from(node, n)
    return results
