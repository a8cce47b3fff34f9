"""Putting tensors on meshes, and moving them between layouts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import DTypeLike

from simmesh.comm.agreement import require_same_everywhere
from simmesh.comm.blocks import Blocks, spread
from simmesh.comm.device import Array, is_on_gpu
from simmesh.comm.reductions import is_float
from simmesh.layout import NO_MESH, Layout, LayoutError, PlacementsLike, ProcessMesh, as_mesh
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import gathered, redistribute
from simmesh.tensor.tensor import Tensor, as_array, as_dtype, as_tensor, derive


def to_tensor(
    data: Any,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    *,
    stop_gradient: bool | None = None,
) -> Tensor:
    """A copy of `data` with no mesh: it counts as Replicate on whichever mesh it meets.

    It is cast to `dtype`, if that is given. With `requires_grad`, or Paddle's
    `stop_gradient=False`, it is a parameter.
    """
    value = as_tensor(gathered(data.value) if isinstance(data, Tensor) else data).value
    value = value if dtype is None else value.astype(as_dtype(dtype))
    return _leaf(value, _needs_gradient(requires_grad, stop_gradient))


def shard_tensor(
    data: Any,
    mesh: ProcessMesh | str,
    placements: PlacementsLike,
    requires_grad: bool = False,
    *,
    dtype: DTypeLike | None = None,
    stop_gradient: bool | None = None,
) -> Tensor:
    """Spread a global array over a mesh.

    data: an array, the same on every process, or a Tensor. A parameter gives a new parameter, to
        use in its place; the result of an op is resharded, so that its gradient still flows back.
    mesh: a ProcessMesh, or text such as "dp=2,mp=2".
    placements: one for each mesh dim, as a list or as text such as "S0,R".
    requires_grad: make it a parameter. A Tensor that is one stays one.
    dtype: the one to cast the data to.
    stop_gradient: Paddle's spelling. False is `requires_grad`, and True stops a Tensor's too.

    >>> x = sm.shard_tensor(np.arange(6).reshape(3, 2), "dp=2,mp=2", "S0,S1")
    >>> x
    Tensor(int64 (3, 2) S0,S1 on dp=2,mp=2)
    >>> x.locals()[1].tolist()
    [[1], [3]]
    """
    requires_grad = _needs_gradient(requires_grad, stop_gradient)
    if not isinstance(data, Tensor):
        array = as_array(data if dtype is None else as_array(data).astype(as_dtype(dtype)))
        layout = Layout(as_mesh(mesh), placements, array.shape)
        require_same_everywhere("shard_tensor", [array])
        return _leaf(DistArray.distribute(array, layout), requires_grad)
    cast = data if dtype is None else data.astype(dtype)
    if data.node is not None and data.requires_grad and not stop_gradient:
        return reshard(cast, mesh, placements)
    layout = Layout(as_mesh(mesh), placements, data.shape)
    tensor = _leaf(redistribute(cast.value, layout), requires_grad or data.is_parameter)
    if data.is_parameter:
        tensor.name, tensor.need_clip = data.name, data.need_clip
        if stop_gradient or not (requires_grad or data.requires_grad):
            tensor.requires_grad, tensor.stopped = False, stop_gradient or data.stopped
    return tensor


def dtensor_from_fn(
    fn: Callable[..., Any],
    mesh: ProcessMesh | str,
    placements: PlacementsLike,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The global array `fn(*args, **kwargs)`, spread over `mesh` by `placements`.

    >>> sm.dtensor_from_fn(np.ones, "dp=2", "S0", shape=[4, 3])
    Tensor(float64 (4, 3) S0 on dp=2)
    """
    return shard_tensor(fn(*args, **kwargs), mesh, placements)


def reshard(tensor: Any, mesh: ProcessMesh | str, placements: PlacementsLike) -> Tensor:
    """The same global array as `tensor`, laid out by `placements` on `mesh`, its own or another.

    Backward moves the gradient to the source's placements, with Replicate for a Partial.

    >>> total = sm.shard_tensor(np.arange(4), "dp=2", "S0").sum()
    >>> total.placements, int(total.locals()[0])
    (P, 1)
    >>> int(sm.reshard(total, "dp=2", "R").locals()[0])
    6
    """
    source = as_tensor(tensor)
    return move(source, Layout(as_mesh(mesh), placements, source.shape))


def move(tensor: Tensor, target: Layout) -> Tensor:
    """`reshard`, given a Layout."""
    source = tensor.value.layout

    def backward(grad: DistArray) -> list[DistArray]:
        return [redistribute(grad, source.met_on(target.mesh).reduced())]

    return derive([redistribute(tensor.value, target)], [tensor], backward)[0]


def reduced(x: Tensor) -> Tensor:
    """`x` with no reduction pending, so that the ops that use it do not each make it."""
    return move(x, x.value.layout.reduced()) if x.value.layout.partials else x


def unshard_dtensor(tensor: Tensor) -> Tensor:
    """Gather `tensor` into one that has no mesh. Its gradient flows back."""
    return move(tensor, Layout(NO_MESH, (), tensor.shape))


def dtensor_from_local(
    local_arrays: Mapping[int, Any],
    mesh: ProcessMesh | str,
    placements: PlacementsLike,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor from every rank's block.

    local_arrays: {rank: block}. Shapes must follow the split rule, and replicas must agree.
    mesh, placements: how the blocks fit together.
    requires_grad: make it a parameter.

    >>> sm.dtensor_from_local({0: [1, 2], 1: [3]}, "dp=2", "S0").numpy()
    array([1, 2, 3])
    """
    mesh = as_mesh(mesh)
    if not isinstance(local_arrays, Mapping) or local_arrays.keys() != set(mesh.ranks):
        given = list(local_arrays) if isinstance(local_arrays, Mapping) else type(local_arrays)
        raise LayoutError(f"give a dict with one array for each rank of {mesh}, not {given}")
    arrays = {rank: as_array(local_arrays[rank]) for rank in mesh.ranks}
    first = arrays[mesh.ranks[0]]
    for rank, array in arrays.items():
        if (array.dtype, is_on_gpu(array)) != (first.dtype, is_on_gpu(first)):
            raise LayoutError(
                f"rank {rank} has {array.dtype} data but rank {mesh.ranks[0]} has {first.dtype}: "
                "give all ranks one dtype and device"
            )
    layout = Layout.from_local_shapes(mesh, placements, {r: a.shape for r, a in arrays.items()})
    require_equal_replicas(layout, arrays)
    blocks = Blocks.build(spread(mesh, layout.varying), lambda at: arrays[mesh.ranks[at]].copy())
    return _leaf(DistArray(layout, first.dtype, blocks, is_on_gpu(first)), requires_grad)


def require_equal_replicas(layout: Layout, arrays: Mapping[int, Array]) -> None:
    ranks = layout.mesh.ranks
    for rank, block in zip(ranks, spread(layout.mesh, layout.varying).block_at, strict=True):
        mine, model = arrays[rank], arrays[ranks[block]]
        if mine is not model and not ((mine == model) | (mine != mine) & (model != model)).all():
            raise LayoutError(
                f"ranks {ranks[block]} and {rank} are replicas in {layout}, but their arrays "
                "differ. If they are terms of a sum, place them as P; if pieces, as S<axis>"
            )


def _needs_gradient(requires_grad: bool, stop_gradient: bool | None) -> bool:
    if requires_grad and stop_gradient:
        raise ValueError("requires_grad=True and stop_gradient=True contradict: give one of them")
    return requires_grad if stop_gradient is None else not stop_gradient


def _leaf(value: DistArray, requires_grad: bool) -> Tensor:
    if requires_grad and not is_float(value.dtype):
        raise ValueError(f"only real floats have gradients, not {value.dtype}: cast the data")
    tensor = Tensor(value)
    tensor.requires_grad = tensor.was_parameter = bool(requires_grad)
    return tensor
