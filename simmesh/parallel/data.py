"""Batches: sharding them over a mesh, and cutting them into micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from simmesh.layout import Layout, ProcessMesh, Shard, as_mesh
from simmesh.layout.runs import chunk
from simmesh.tensor.autograd import add_gradients
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.nested import map_leaves, named_leaves
from simmesh.tensor.placing import shard_tensor
from simmesh.tensor.redistribute import gathered, redistribute
from simmesh.tensor.tensor import Tensor
from simmesh.tensor.transfer import rows_of

Dims = str | int | Sequence[str | int] | None
Loss = Callable[[Any, Any], Tensor]
BatchLoss = Callable[[Any], Tensor]


def shard_batch(batch: Any, mesh: ProcessMesh, dims: Dims) -> Any:
    """Split axis 0 of every array over `dims`, the first of them outermost. No row is lost."""
    listed = [] if dims is None else [dims] if isinstance(dims, str | int) else dims
    indices = [mesh.dim(dim) for dim in listed]

    def shard(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        layout = Layout.replicated(mesh, leaf.shape)
        for dim in indices if leaf.ndim else []:
            layout = layout.placing(dim, Shard(0))
        return shard_tensor(leaf, mesh, layout.placements)

    return map_leaves(shard, batch)


def shard_dataloader(
    dataloader: Iterable[Any],
    meshes: ProcessMesh | str | Sequence[ProcessMesh],
    input_keys: Sequence[str] | None = None,
    shard_dims: Dims | Sequence[Dims] = None,
) -> Iterable[Any]:
    """The same batches, with axis 0 of every array split over a mesh. Every process reads them all.

    dataloader: the global batches, as arrays in tuples, lists or dicts.
    meshes: one mesh, or a list with one for each field of a batch. Of just two, the last field
        takes the second, as labels do in a pipeline.
    input_keys: the order of the fields, where a batch is a dict.
    shard_dims: the mesh dim that splits the rows, or several, or None. With a list of meshes, it
        may have an entry for each.

    >>> list(sm.shard_dataloader([np.ones((5, 3))], "dp=2,mp=2", shard_dims="dp"))
    [Tensor(float64 (5, 3) S0,R on dp=2,mp=2)]
    """
    listed = list(map(as_mesh, [meshes] if isinstance(meshes, ProcessMesh | str) else meshes))
    one_each = len(listed) > 1 and isinstance(shard_dims, list | tuple)
    dims: Any = shard_dims if one_each else [shard_dims] * len(listed)
    if len(dims) != len(listed) or not listed:
        raise ValueError(f"shard_dims has {len(dims)} entries for {len(listed)} meshes")
    for mesh, own in zip(listed, dims, strict=True):
        shard_batch((), mesh, own)  # refuses a dim that the mesh lacks now, not at the first batch
    return _ShardedLoader(dataloader, list(zip(listed, dims, strict=True)), input_keys)


@dataclass
class _ShardedLoader:
    batches: Any
    targets: list[tuple[ProcessMesh, Dims]]
    input_keys: Sequence[str] | None

    def __iter__(self) -> Iterator[Any]:
        return map(self._shard, self.batches)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def __len__(self) -> int:
        return len(self.batches)

    def _shard(self, batch: Any) -> Any:
        named, listed = isinstance(batch, Mapping), isinstance(batch, tuple | list)
        if len(self.targets) == 1 or not (named or listed):
            return shard_batch(batch, *self.targets[0])
        keys = list(self.input_keys or batch) if named else list(range(len(batch)))
        targets = self.targets
        if len(targets) == 2:
            targets = targets[:1] * (len(keys) - 1) + targets[1:]
        if len(targets) != len(keys) or (named and not set(keys) <= set(batch)):
            raise ValueError(
                f"a batch has {len(batch)} fields, for {len(targets)} meshes and {keys}"
            )
        fields = {
            key: shard_batch(batch[key], *target) for key, target in zip(keys, targets, strict=True)
        }
        return {**batch, **fields} if named else type(batch)(fields.values())


def accumulate_gradients(
    model: Any,
    batch: Any,
    loss: Loss,
    micro_batches: int,
    weight: Callable[[Any], float] | None = None,
    batch_loss: BatchLoss | None = None,
) -> float:
    """Run forward and backward on each micro-batch, and return the loss of the whole batch.

    model, batch: what `loss` is given, the batch in pieces along axis 0.
    loss: `loss(model, micro_batch)` is a mean.
    micro_batches: how many pieces. Gradients are reduced once, after the last.
    weight: `weight(micro_batch)` is how many terms its loss averages; by default its rows.
    batch_loss: `batch_loss(model)` is a term that is no mean over rows, such as a balance loss
        over the whole batch. It is added last, so every backward pass waits for it, as in GPipe.

    >>> w = sm.to_tensor(2.0, requires_grad=True)
    >>> sm.accumulate_gradients(w, np.arange(4.0), lambda w, x: (w * x).mean(), 2)
    3.0
    >>> w.grad.item()
    1.5
    """
    total, gradients = pending_gradients(model, batch, loss, micro_batches, weight, batch_loss)
    for leaf, grad in gradients.items():
        leaf.accumulate_grad(grad)
    return float(gathered(total.value))


def pending_gradients(
    model: Any,
    batch: Any,
    loss: Loss,
    micro_batches: int,
    weight: Callable[[Any], float] | None,
    batch_loss: BatchLoss | None = None,
) -> tuple[Tensor, dict[Tensor, DistArray]]:
    """The loss, and each leaf's gradient in the order in which the backward pass reached it."""
    if not isinstance(micro_batches, int) or micro_batches < 1:
        raise ValueError(f"micro_batches is {micro_batches!r}, but must be 1 or more")
    terms = _terms(model, batch, loss, micro_batches, weight)
    if batch_loss:
        terms = [sum(list(terms), _scalar(batch_loss(model)))]
    values: list[Tensor] = []
    gradients: dict[Tensor, DistArray] = {}
    for term in terms:
        values.append(term.detach())
        for leaf, grad in term.leaf_gradients().items():
            gradients[leaf] = add_gradients(gradients[leaf], grad) if leaf in gradients else grad
    return sum(values[1:], values[0]), gradients


def _terms(
    model: Any, batch: Any, loss: Loss, micro_batches: int, weight: Callable[[Any], float] | None
) -> Iterable[Tensor]:
    """Each micro-batch's share of the loss. Its forward pass runs when it is asked for."""
    if micro_batches == 1:
        yield _scalar(loss(model, batch))
        return
    parts = _cut(batch, micro_batches)
    weights = [float(_known_to_all((weight or _rows)(part))) for part in parts]
    if min(weights) < 0 or not 0 < sum(weights) < np.inf:
        raise ValueError(f"the micro-batches weigh {weights}: none may be negative, nor all 0")
    for part, share in zip(parts, weights, strict=True):
        mean = _scalar(loss(model, part))
        if share:  # a mean over nothing may be NaN
            yield mean * (share / sum(weights))


def _scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.size != 1:
        raise ValueError(f"the loss must be a Tensor of one element, not {loss!r}")
    return loss.reshape(()) if loss.ndim else loss


def _known_to_all(number: Any) -> Any:
    return gathered(number.value).item() if isinstance(number, Tensor) else number


def _has_rows(leaf: Any) -> bool:
    return bool(getattr(leaf, "ndim", 0))


def _rows(batch: Any) -> int:
    lengths = {len(leaf) for _, leaf in named_leaves(batch) if _has_rows(leaf)}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError(f"a batch's arrays need one length along axis 0, not {sorted(lengths)}")
    return lengths.pop()


def _cut(batch: Any, parts: int) -> list[Any]:
    """Micro-batches by the split rule, each laid out as the batch is, as a loader would give.

    They are cut from the global batch, so that the maths does not depend on the mesh.
    """
    rows = [chunk(range(_rows(batch)), parts, index) for index in range(parts)]

    def piece(picked: range, leaf: Any) -> Any:
        if not _has_rows(leaf):
            return leaf
        if not isinstance(leaf, Tensor) or leaf.requires_grad or leaf.process_mesh is None:
            return leaf[picked.start : picked.stop]
        return Tensor(rows_of(redistribute(leaf.value, leaf.value.layout.reduced()), picked))

    return [map_leaves(partial(piece, picked), batch) for picked in rows if picked]
