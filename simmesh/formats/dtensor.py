"""What a pickled DTensor says about itself. The fields are private, and vary between versions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from simmesh.formats.notes import checked_claim
from simmesh.formats.stored import Array, Claim, Stored, TensorFile, checked_shape, checked_text
from simmesh.formats.unpickle import Inert
from simmesh.layout.mesh import MAX_RANKS

_REDUCTIONS = {"sum": "P", "avg": "Pavg", "max": "Pmax", "min": "Pmin", "product": "Pprod"}
_UNKNOWN_NORM = (
    "It is a norm of each rank's piece. PyTorch does not save its order, and simmesh supports "
    "only 2: save its .full_tensor()."
)
_UNSUPPORTED = (
    "Its placements are of a kind that simmesh does not support: save its .full_tensor()."
)


def local_piece(
    local: Any, spec: Inert, convert: Callable[[Any], Any], meshes: dict[int, Claim]
) -> Any:
    """The `local` tensor with the claim of its `spec`. `meshes` keeps those that were read."""
    if not isinstance(local, Stored):
        return local
    try:
        mesh = spec.attributes["mesh"]
        if mesh.attributes.get("_coordinate_on_dim", ()) is None:
            return None  # this rank is not in the mesh, and holds an empty placeholder
        if id(mesh) not in meshes:
            meshes[id(mesh)] = _mesh(mesh.attributes, convert)
        claim = _claim(spec.attributes, meshes[id(mesh)])
        return replace(local, claim=claim, doubt=_UNKNOWN_NORM if claim.norm else local.doubt)
    except (LookupError, AttributeError, TypeError, ValueError):
        return replace(local, doubt=_UNSUPPORTED)


def _mesh(fields: dict[str, Any], convert: Callable[[Any], Any]) -> Claim:
    """A claim without placements."""

    def ranks_in(node: Any) -> Any:
        tensor = convert(node)
        if math.prod(tensor.shape) > MAX_RANKS:
            raise ValueError("too many ranks")
        return tensor.load()

    if "_layout" in fields:  # each dim is sizes and strides into a list of ranks
        axes = [axis.attributes for axis in fields["_layout"].attributes["axes"][:32]]
        sizes = [checked_shape(axis["shape"]) for axis in axes]
        if math.prod(map(math.prod, sizes)) > MAX_RANKS:
            raise ValueError("too many ranks")
        index = np.zeros((), int)
        for lengths, axis in zip(sizes, axes, strict=True):
            for length, stride in zip(lengths, checked_shape(axis["stride"]), strict=True):
                index = np.add.outer(index, stride * np.arange(length))
        grid = ranks_in(fields["_rank_map"])[index].reshape(list(map(math.prod, sizes)))
    else:
        grid = ranks_in(fields["mesh"])
    names = fields.get("_mesh_dim_names") or fields.get("mesh_dim_names")
    return Claim((), grid.shape, tuple(names[:33]) if names else None, tuple(grid.ravel().tolist()))


def _claim(spec: dict[str, Any], mesh: Claim) -> Claim:
    orders = {
        checked_shape(entry.args[:1])[0]: checked_shape(entry.args[1])
        for entry in (spec.get("shard_order") or ())[:32]
    }
    placements, norms = [], set()
    for dim, placement in enumerate(spec["placements"][:33]):
        kind, fields = placement.name.removeprefix("torch."), placement.attributes
        if kind in ("_NormPartial", "Partial", "_Partial") and fields["reduce_op"] == "sum":
            norms.add(float(fields.get("norm_type", 2)) if kind == "_NormPartial" else None)
        kind = kind.replace("_NormPartial", "Partial")
        placements.append(spell_placement(kind, fields, dim, orders))
    (norm,) = norms or {None}
    return checked_claim(replace(mesh, placements=tuple(placements), norm=norm))


def spell_placement(
    kind: str, fields: dict[str, Any], mesh_dim: int, orders: dict[int, tuple[int, ...]]
) -> str:
    """A DTensor placement in our notation. `orders` has the mesh dims that split each axis."""
    if kind == "_StridedShard":
        return f"S{fields['dim']:d}/{fields.get('split_factor') or fields['sf']:d}"
    if kind == "Shard":
        axis = f"S{fields['dim']:d}"
        order = list(orders.get(fields["dim"], ()))
        return axis + (f"@{order.index(mesh_dim)}" if order != sorted(order) else "")
    if kind in ("Partial", "_Partial"):
        return _REDUCTIONS[checked_text(fields["reduce_op"])]
    return {"Replicate": "R"}[kind]


def with_whole_norms(files: dict[int, TensorFile]) -> dict[int, TensorFile]:
    """The ranks' files, with each norm of a rank's own piece replaced by that of the whole.

    PyTorch calls such a norm a Partial, but no reduction in our notation puts it together.
    """
    done = {}
    for rank, file in files.items():
        norms = {
            name: _whole_norm(name, tensor, tensor.claim, rank, files)
            for name, tensor in file.tensors.items()
            if tensor.claim and tensor.claim.norm
        }
        done[rank] = replace(file, tensors=file.tensors | norms)
    return done


def _whole_norm(
    name: str, own: Stored, claim: Claim, rank: int, files: dict[int, TensorFile]
) -> Stored:
    grid = np.reshape(claim.ranks or range(math.prod(claim.mesh_shape)), claim.mesh_shape)
    terms = []
    if rank in grid:  # the terms lie along the Partial dims, through this rank's position
        at = np.argwhere(grid == rank)[0]
        along = [slice(None) if p == "P" else n for p, n in zip(claim.placements, at, strict=True)]
        terms = [files[r].tensors.get(name) if r in files else None for r in grid[*along].ravel()]
    found = [term for term in terms if term and term.shape == own.shape]
    if not found or len(found) < len(terms):
        return replace(own, claim=None, doubt=_UNSUPPORTED)
    placements = tuple("R" if p == "P" else p for p in claim.placements)
    load = partial(_norm, found, claim.norm or 2, own.dtype)
    return replace(own, load=load, claim=replace(claim, placements=placements, norm=None))


def _norm(terms: list[Stored], p: float, dtype: np.dtype[Any]) -> Array:
    stacked = np.array([term.load() for term in terms], np.float64)
    return np.asarray(np.linalg.norm(stacked, p, axis=0)).astype(dtype)
