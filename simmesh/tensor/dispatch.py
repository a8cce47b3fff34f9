"""Op declarations, and the one function through which every op runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from simmesh.comm.blocks import Blocks, Spread, common_spread
from simmesh.comm.device import Array
from simmesh.comm.reductions import is_float, is_narrow
from simmesh.layout import NO_MESH, Layout, LayoutError, ProcessMesh, Shape
from simmesh.tensor import autograd, context, rules
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.signature import Factors, Signature, resolve
from simmesh.tensor.tensor import Tensor

Kernel = Callable[..., Array]
Settings = tuple[tuple[str, Any], ...]

OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False)
class Op:
    """All that there is to say about a primitive. Its placement rules are derived.

    kernel(*blocks, **settings) is plain NumPy on one rank's blocks.
    gradients[n](g, out, *blocks, **settings) is operand n's; broadcasting is undone afterwards.
    signature(*shapes, **settings) names the axes, unless it is the same text for every call.
    branch(*blocks, **settings), for an op with a kink or a jump, says on which side of it each
    element lies. An op that makes integers or booleans of floats needs none: its result says so.
    """

    name: str
    kernel: Kernel
    gradients: Sequence[Kernel | None] | Callable[[int], Kernel]
    signature: str | Callable[..., Signature]
    linear: rules.Groups | Callable[[int], rules.Groups] = ()  # or from the number of operands
    reduce_type: str = "sum"  # how a factor that the result lacks is reduced
    dtype: Callable[..., np.dtype] | None = None  # by default the kernel is tried on tiny arrays
    sized: bool = False  # the kernel is also passed the shape of its result's block
    branch: Kernel | None = None  # `verify` follows the choices that rounding may tip

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, *operands: Tensor, **settings: Any) -> Tensor:
        here = context.current()
        if here.interceptors:
            with context.using(interceptors=here.interceptors[:-1]):
                intercepted: Tensor = here.interceptors[-1](self, operands, settings)
            return intercepted
        values = [operand.in_use() for operand in operands]
        recipe = _recipe(
            self, tuple([(v.layout, v.dtype) for v in values]), tuple(settings.items())
        )
        on_gpu = True in [v.on_gpu for v in values]
        inputs = [
            (v if target is None else redistribute(v, target)).on_device(on_gpu).blocks
            for v, target in zip(values, recipe.moves, strict=True)
        ]
        common = common_spread(inputs)
        columns = [blocks.on(common) for blocks in inputs]
        if self.sized:
            columns.append(_block_shapes(recipe.result, common))
        out = Blocks(common, list(map(recipe.kernel, *columns)))
        result = Tensor(DistArray(recipe.result, recipe.dtype, out, on_gpu))
        if here.grad_enabled and recipe.differentiable:
            needed = [n for n in recipe.differentiable if operands[n].requires_grad]
            if needed:
                if recipe.dtype.kind == "c":
                    raise ValueError(f"{self.name} is complex here, and has no gradient: detach()")
                backward = partial(_backward, recipe, needed, out, inputs)
                result.come_from(autograd.Node([operands[n] for n in needed], backward))
        return result

    def factors(self, shapes: tuple[Shape, ...], **settings: Any) -> Factors:
        if isinstance(self.signature, str):
            return resolve(Signature(self.signature), shapes)
        return resolve(self.signature(*shapes, **settings), shapes)

    def linear_groups(self, n_operands: int) -> rules.Groups:
        return self.linear(n_operands) if callable(self.linear) else self.linear

    def gradient(self, operand: int) -> Kernel | None:
        if callable(self.gradients):
            return self.gradients(operand)
        return self.gradients[operand] if operand < len(self.gradients) else None


class _Recipe:
    """What a call does, worked out from layouts and dtypes alone: so all processes agree on it."""

    def __init__(
        self, op: Op, kinds: tuple[tuple[Layout, np.dtype], ...], settings: Settings
    ) -> None:
        given, dtypes = zip(*kinds, strict=True)
        mesh = _common_mesh(op, given)
        try:
            factors, self.dtype = _result(op, tuple(x.shape for x in given), dtypes, settings)
        except ValueError as error:
            raise type(error)(f"{op.name} of {' and '.join(map(str, given))}: {error}") from None
        held = [layout.met_on(mesh) for layout in given]
        # A sum that wraps or rounds in one dtype is not the same sum in another.
        linear = [
            g for g in op.linear_groups(len(given)) if all(dtypes[n] == self.dtype for n in g)
        ]
        self.operands, self.result = rules.choose_layouts(factors, linear, op.reduce_type, held)
        self.moves = [None if a == b else b for a, b in zip(given, self.operands, strict=True)]
        self.op, self.dtypes, self.settings = op, dtypes, settings
        self.broadcast = factors.broadcast
        # For each operand, a bit for every mesh dim along which it is Partial.
        self.terms = [sum(1 << dim for dim, _ in layout.partials) for layout in self.operands]
        self.kernel = self.bind(op.kernel, self.dtype)
        floats = [n for n, dtype in enumerate(dtypes) if is_float(dtype) and op.gradient(n)]
        self.differentiable = floats if self.dtype.kind not in "biu" else []

    def bind(self, kernel: Kernel, dtype: np.dtype) -> Kernel:
        kernel = partial(kernel, **dict(self.settings)) if self.settings else kernel
        if not any(map(is_narrow, (dtype, *self.dtypes))):
            return kernel
        return lambda *blocks: kernel(*map(_widen, blocks)).astype(dtype)


_recipe = lru_cache(maxsize=8192)(_Recipe)


def _widen(block: Array) -> Array:
    """A sized kernel's last argument is a shape, which has no dtype."""
    return block.astype(np.float32) if hasattr(block, "dtype") and is_narrow(block.dtype) else block


def _common_mesh(op: Op, layouts: Sequence[Layout]) -> ProcessMesh:
    meshes = [layout.mesh for layout in layouts if layout.mesh is not NO_MESH]
    if any(mesh != meshes[0] for mesh in meshes):
        raise LayoutError(
            f"{op.name} got tensors on different meshes: {' and '.join(map(str, layouts))}. "
            "Move them to one mesh first, with sm.reshard(tensor, mesh, placements)"
        )
    return meshes[0] if meshes else NO_MESH


@lru_cache(maxsize=4096)
def _result(
    op: Op, shapes: tuple[Shape, ...], dtypes: tuple[np.dtype, ...], settings: Settings
) -> tuple[Factors, np.dtype]:
    factors = op.factors(shapes, **dict(settings))
    if op.dtype:
        return factors, op.dtype(*dtypes, **dict(settings))
    # NumPy knows how float16 promotes; the other narrow floats follow it.
    narrow = {dtype for dtype in dtypes if is_narrow(dtype)}
    stand_ins = [np.dtype(np.float16) if dtype in narrow else dtype for dtype in dtypes]
    tiny = [np.ones((1,) * len(shape), d) for shape, d in zip(shapes, stand_ins, strict=True)]
    with np.errstate(all="ignore"):
        dtype = op.kernel(*tiny, **dict(settings)).dtype
    if narrow and dtype == np.float16:
        dtype = narrow.pop() if len(narrow) == 1 else np.dtype(np.float32)
    return factors, dtype


@lru_cache(maxsize=1024)
def _block_shapes(layout: Layout, common: Spread) -> list[Shape]:
    return list(map(layout.shape_at, common.positions))


def _backward(
    recipe: _Recipe, needed: list[int], out: Blocks, inputs: list[Blocks], grad: DistArray
) -> list[DistArray]:
    cotangent, layouts, kernels = _backward_recipe(recipe, grad.layout)
    g = redistribute(grad, cotangent).blocks
    operands = [g, out, *inputs]
    common = common_spread(operands)
    # The op is linear in its Partial operands, so their gradients do not depend on their terms.
    otherwise = g.spread.varying
    for blocks, terms in zip(inputs, recipe.terms, strict=True):
        otherwise |= blocks.spread.varying & ~terms
    gradients = []
    for n in needed:
        distinct = common.over(common.varying & ~recipe.terms[n] | otherwise)
        arrays = list(map(kernels[n], *[blocks.on(distinct) for blocks in operands]))
        gradients.append(
            DistArray(layouts[n], recipe.dtypes[n], Blocks(distinct, arrays), grad.on_gpu)
        )
    return gradients


@lru_cache(maxsize=8192)
def _backward_recipe(
    recipe: _Recipe, arriving: Layout
) -> tuple[Layout, list[Layout], dict[int, Kernel]]:
    cotangent, layouts = rules.gradient_layouts(recipe.operands, recipe.result, arriving)
    kernels = {}
    for n in recipe.differentiable:
        kernel = recipe.op.gradient(n)
        assert kernel is not None
        if recipe.broadcast[n] or recipe.dtypes[n] != recipe.dtype:
            kernel = partial(_fit_to_operand, kernel, n)
        kernels[n] = recipe.bind(kernel, recipe.dtypes[n])
    return cotangent, layouts, kernels


def _fit_to_operand(kernel: Kernel, n: int, g: Array, out: Array, *xs: Array, **kw: Any) -> Array:
    """Sum a gradient over the axes along which its operand was broadcast, and cast it back."""
    grad, shape = kernel(g, out, *xs, **kw), xs[n].shape
    extra = grad.ndim - len(shape)
    axes = [a for a in range(grad.ndim) if a < extra or shape[a - extra] != grad.shape[a]]
    grad = grad.sum(tuple(axes)).reshape(shape) if axes else grad
    return grad.astype(xs[n].dtype, copy=False)
