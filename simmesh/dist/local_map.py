"""local_map: run a user's function once on each rank's blocks, as Megatron-style code does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from simmesh.comm.blocks import Blocks, Spread, every_rank
from simmesh.comm.transport import share
from simmesh.dist.ragged import layouts_of
from simmesh.dist.scheduler import Program
from simmesh.layout import (
    NO_MESH,
    Layout,
    LayoutError,
    Placement,
    PlacementsLike,
    ProcessMesh,
    R,
    Shape,
    as_mesh,
)
from simmesh.tensor import autograd, context
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.redistribute import redistribute
from simmesh.tensor.rules import dual, share_of_term
from simmesh.tensor.tensor import Tensor, as_tensor, derive

Claims = Sequence[PlacementsLike | None] | None


def local_map(
    fn: Callable[..., Any],
    out_placements: PlacementsLike | Sequence[PlacementsLike],
    in_placements: Claims = None,
    in_grad_placements: Claims = None,
    process_mesh: ProcessMesh | str | None = None,
) -> Callable[..., Any]:
    """Make a function that is written for one rank's blocks a function of global tensors.

    fn: it gets the arguments' blocks, as tensors with no mesh, and may call `sm.dist`.
    out_placements: how the ranks' results fit together; one entry each, if there are several.
        Pieces may have any lengths along the axis that is claimed to be split.
    in_placements: for each argument, what to reshard it to first. None leaves it as it is.
    in_grad_placements: how the ranks' gradients of each argument fit together. None is the truth.
    process_mesh: by default that of the first argument that has one.

    These claims are believed, as in a real stack.

    >>> own_sum = sm.local_map(lambda block: block.sum(), "P")
    >>> own_sum(sm.shard_tensor(np.arange(4), "dp=2", "S0")).item()
    6
    """

    @functools.wraps(fn)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if named := [name for name, value in kwargs.items() if isinstance(value, Tensor)]:
            raise LayoutError(f"local_map takes tensors by position, not as {named[0]}=...")
        mesh = _mesh_of(args) if process_mesh is None else as_mesh(process_mesh)
        claims = _one_each("in_placements", in_placements, args)
        call = _RankTapes(fn, args, kwargs, mesh, claims)
        call.run(out_placements)
        grad_claims = _one_each("in_grad_placements", in_grad_placements, args)
        backward = functools.partial(call.backward, call.gradient_layouts(grad_claims))
        derived = derive(call.outputs, list(call.parents.values()), backward)
        # A result that left the tape on every rank, as through numpy(), has no gradient.
        results = [y if on else y.detach() for y, on in zip(derived, call.on_tape, strict=True)]
        return results[0] if call.container is None else call.container(results)

    return mapped


class _Report(NamedTuple):
    """What every process must know of one rank's results."""

    container: type | None
    kinds: list[tuple[np.dtype, bool]]  # each result's dtype, and whether it is on a GPU
    shapes: list[Shape]
    on_tape: list[bool]
    draws: int


class _RankTapes:
    """One call of a mapped function. Each rank that this process holds has a tape of its own."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mesh: ProcessMesh,
        claims: list[PlacementsLike | None],
    ) -> None:
        self.fn, self.args, self.kwargs, self.mesh = fn, args, kwargs, mesh
        self.name = f"local_map({getattr(fn, '__name__', 'fn')})"
        self.ranks: Spread = every_rank(mesh)
        self.parents = {
            n: as_tensor(arg)
            for n, arg in enumerate(args)
            if isinstance(arg, Tensor) or claims[n] is not None
        }
        self.inputs = {n: self._placed(parent, claims[n]) for n, parent in self.parents.items()}
        self.tapes: dict[int, tuple[dict[int, Tensor], list[Tensor]]] = {}  # by position
        self.returned: list[Layout] = []  # of the results' blocks, before any are evened out
        self.outputs: list[DistArray] = []
        self.on_tape: list[bool] = []
        self.container: type | None = None

    def _placed(self, tensor: Tensor, claim: PlacementsLike | None) -> DistArray:
        value = tensor.in_use()
        if value.mesh is not NO_MESH and value.mesh != self.mesh:
            raise LayoutError(
                f"{self.name} runs on {self.mesh}, but got {value}: move it with sm.reshard first"
            )
        held = value.layout.placements or (R,) * self.mesh.ndim
        return redistribute(value, Layout(self.mesh, held if claim is None else claim, value.shape))

    def run(self, out_placements: Any) -> None:
        reports = Program(self.name, self._run_rank, self.mesh).run()
        everyone = share((self.name,), self.ranks, reports)
        self.container, kinds = everyone[0].container, everyone[0].kinds
        if any(report.kinds != kinds for report in everyone):
            raise LayoutError(
                f"{self.name} must return as many results, of one dtype, on each rank"
            )
        context.current().stream.draws = max(report.draws for report in everyone)
        claims = self._output_claims(out_placements, len(kinds))
        for n, (dtype, on_gpu) in enumerate(kinds):
            shapes = dict(zip(self.mesh.ranks, (r.shapes[n] for r in everyone), strict=True))
            returned, layout = layouts_of(self.mesh, claims[n], shapes)
            held = every_rank(returned.mesh)
            tapes = (self.tapes[_position_on(self.mesh, returned.mesh, p)] for p in held.positions)
            blocks = Blocks(held, [_block(results[n].value) for _, results in tapes])
            self.returned.append(returned)
            self.outputs.append(redistribute(DistArray(returned, dtype, blocks, on_gpu), layout))
            self.on_tape.append(any(report.on_tape[n] for report in everyone))

    def _run_rank(self, position: int) -> _Report:
        local = {n: Tensor(_own_block(v, position)) for n, v in self.inputs.items()}
        for n, tensor in local.items():
            tensor.requires_grad = self.parents[n].requires_grad
        returned = self.fn(*[local.get(n, arg) for n, arg in enumerate(self.args)], **self.kwargs)
        several = isinstance(returned, tuple | list)
        results = [as_tensor(result) for result in (returned if several else [returned])]
        own = set(local.values())
        strays = [t for t in results if t.process_mesh] + autograd.leaves_of(results)
        if stray := [tensor for tensor in strays if tensor not in own]:
            raise LayoutError(
                f"{self.name} uses {stray[0]} from outside. Pass it as an argument, so that each "
                "rank gets its own block and the gradient is reduced"
            )
        self.tapes[position] = local, results
        return _Report(
            (list if isinstance(returned, list) else tuple) if several else None,
            [(y.dtype, y.value.on_gpu) for y in results],
            [y.shape for y in results],
            [y.requires_grad for y in results],
            context.current().stream.draws,
        )

    def _output_claims(self, claims: Any, n_outputs: int) -> Sequence[PlacementsLike]:
        if self.container is None:
            nested = isinstance(claims, list | tuple) and len(claims) == 1
            return claims if nested and not isinstance(claims[0], Placement) else [claims]
        if isinstance(claims, str | Placement) or len(claims) != n_outputs:
            raise LayoutError(
                f"{self.name} returns {n_outputs} results, so out_placements needs {n_outputs} "
                f"entries, not {claims!r}"
            )
        return list(claims)

    @functools.cached_property
    def _same_on_every_rank(self) -> list[bool]:
        """For each mesh dim: do its ranks all claim to compute the same?"""
        return [
            all(y.layout.placements[d] == R for y in self.outputs) for d in range(self.mesh.ndim)
        ]

    def gradient_layouts(self, claims: list[PlacementsLike | None]) -> dict[int, Layout]:
        return {
            n: dual(x.layout, self._same_on_every_rank)
            if (claim := claims[n]) is None
            else Layout(self.mesh, claim, x.shape)
            for n, x in self.inputs.items()
        }

    def backward(
        self, layouts: dict[int, Layout], *grads: DistArray | None
    ) -> list[DistArray | None]:
        cotangents = {n: self._cotangent(n, g) for n, g in enumerate(grads) if g is not None}

        def on_rank(position: int) -> dict[Tensor, DistArray]:
            _, results = self.tapes[position]
            return autograd.backpropagate(
                (results[n], _own_block(grad, _position_on(grad.mesh, self.mesh, position)))
                for n, grad in cotangents.items()
                if results[n].requires_grad
            )

        found = Program(f"the backward pass of {self.name}", on_rank, self.mesh).run()
        return [
            self._gradient(n, layouts[n], found) if parent.requires_grad else None
            for n, parent in self.parents.items()
        ]

    def _cotangent(self, n: int, grad: DistArray) -> DistArray:
        """Result n's gradient, in blocks like those that the ranks returned."""
        layout, returned = self.outputs[n].layout, self.returned[n]
        grad = redistribute(grad, dual(layout, self._same_on_every_rank))
        if returned != layout:
            same = dict(zip(self.mesh.dim_names, self._same_on_every_rank, strict=True))
            whole = [same.get(name, False) for name in returned.mesh.dim_names]
            grad = redistribute(grad, dual(returned, whole))
        return grad.times(share_of_term(layout))

    def _gradient(self, n: int, layout: Layout, found: list[dict[Tensor, DistArray]]) -> DistArray:
        value = self.inputs[n]
        if layout.splits != value.layout.splits:
            for position in range(self.mesh.size):
                if layout.shape_at(position) != value.layout.shape_at(position):
                    raise LayoutError(
                        f"argument {n} of {self.name} is {value.layout}, so the blocks of its "
                        f"gradient do not have the shapes of {layout}: correct in_grad_placements"
                    )
        arrays = [
            _block(grads.get(leaf) or leaf.value.map(np.zeros_like))
            for position, grads in zip(self.ranks.positions, found, strict=True)
            for leaf in [self.tapes[position][0][n]]
        ]
        grad = value.holding(layout, Blocks(self.ranks, arrays))
        return grad.times(1 / share_of_term(value.layout))


def _block(value: DistArray) -> Any:
    return value.blocks.arrays[0]


def _own_block(value: DistArray, position: int) -> DistArray:
    return DistArray.without_mesh(value.blocks.at(position))


def _position_on(mesh: ProcessMesh, other: ProcessMesh, position: int) -> int:
    """Where `mesh` has the rank that `other` has at `position`."""
    return mesh.positions[other.ranks[position]]


def _mesh_of(args: Sequence[Any]) -> ProcessMesh:
    for arg in args:
        if isinstance(arg, Tensor) and arg.process_mesh is not None:
            return arg.process_mesh
    raise LayoutError("no argument of local_map is on a mesh: shard one, or pass process_mesh")


def _one_each(name: str, claims: Claims, args: Sequence[Any]) -> list[PlacementsLike | None]:
    if claims is None:
        return [None] * len(args)
    entries: list[PlacementsLike | None] = [claims] if isinstance(claims, str) else list(claims)
    if len(entries) != len(args):
        raise LayoutError(
            f"{name} has {len(entries)} entries for {len(args)} arguments: give one for each, "
            "with None for an argument that is left as it is"
        )
    return entries
