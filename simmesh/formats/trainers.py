"""How Megatron, DeepSpeed and transformers' Trainer arrange a checkpoint folder."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from simmesh.formats.stored import DumpError, TensorFile
from simmesh.layout import ProcessMesh

RANK = re.compile(r"rank[-_.= ]?(\d+)", re.IGNORECASE)

# Files that hold the name or the number of the newest save.
_POINTERS = {"latest": "{}", "latest_checkpointed_iteration.txt": "iter_{:0>7}"}

# These stacks name a file by its positions in their groups, not by a rank. It is the file of every
# rank in those positions.
_POSITIONS = [
    r"mp_rank_(?P<tp>\d\d+)(?:_(?P<pp_or_ep>\d{3})|_(?P<pp>\d{3})_(?P<ep>\d{3}))?",
    r"(?:layer_\d+_)?(?:expert_\d+_)?mp_rank_(?P<mp>\d+)_model_states\.pt",
    r"(?:bf16_)?zero_pp_rank_(?P<dp>\d+)_?mp_rank_(?P<mp>\d+)_(?:model|optim)_states\.pt",
    r"expp_rank_(?P<ep>\d+)_mp_rank_(?P<mp>\d+)_optim_states\.pt",
    r"layer_\d+-model_(?P<tp>\d+)-model_states\.pt",
]
_TP, _PP, _EP = {"tp", "mp", "tensor", "model"}, {"pp", "pipe", "pipeline"}, {"ep", "expert"}

# What may lie beside a whole model's own weights.
_OTHER_COPIES = re.compile(
    r"pytorch_model(-\d+-of-\d+)?\.bin|consolidated\..*"
    r"|original|sharded|checkpoint-\d+|global_step\d+"
)

# What describes the job and not its result, and so rightly differs between two runs.
_BOOKKEEPING = {
    r"model_optim_rng\.pt|common\.pt": "rng_state rerun_state_machine "
    "rerun_state_machine_state num_floating_point_operations_so_far",
    r".*_(model|optim)_states\.pt": "ds_config dp_world_size mp_world_size param_shapes "
    "frozen_param_shapes checkpoint_parallel_dimensions universal_checkpoint_info partition_count "
    "group_paddings param_alignment_paddings param_slice_mappings random_rng_state np_rng_state "
    "torch_rng_state cuda_rng_state rng_tracker_states",
}


def newest_save(folder: Path) -> Path:
    """The subfolder that Megatron or DeepSpeed would resume from. Otherwise `folder`."""
    for name, spelling in _POINTERS.items():
        if (folder / name).is_file() and (folder / name).stat().st_size < 256:
            tag = (folder / name).read_text(errors="replace").strip()
            saves = {path.name: path for path in folder.iterdir() if path.is_dir()}
            if save := saves.get(spelling.format(tag)) or saves.get(tag):
                return save
    return folder


def is_whole_model(folder: Path) -> bool:
    """Whether `save_pretrained`, the Trainer or Accelerate wrote it, with each tensor once."""
    names = {path.name for path in folder.iterdir()}
    if any(RANK.search(name) for name in names):
        return False
    weights = {"model.safetensors", "pytorch_model.bin"}
    marks = {"trainer_state.json", *(f"{name}.index.json" for name in weights)}
    beside_weights = {"config.json", "random_states_0.pkl"}
    return bool(names & marks or (names & weights and names & beside_weights))


def require_shards(folder: Path) -> None:
    """A model that lost one of its files must not pass for a model with fewer weights."""
    names = {path.name for path in folder.iterdir()}
    sharded = (re.fullmatch(r"(.+)-\d{5}-of-(\d{5})(\.\w+)", name) for name in names)
    for stem, count, suffix in sorted({found.groups() for found in sharded if found}):
        for number in range(1, int(count) + 1):
            if (shard := f"{stem}-{number:05}-of-{count}{suffix}") not in names:
                raise DumpError(f"{folder}: {shard} is missing. Save or download the model again.")


def why_unused(path: Path) -> str | None:
    """What a file or subfolder of these stacks is, if it is not to be compared."""
    if re.fullmatch(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl", path.name):
        return "the state of random generators, not a result"
    if _OTHER_COPIES.fullmatch(path.name) and is_whole_model(path.parent):
        if path.name.startswith("global_step"):
            return "DeepSpeed's files for each rank: check it by itself"
        if any(path.parent.glob("model*.safetensors")):
            return "another copy of the weights: as in transformers, the safetensors count"
    return None


def without_bookkeeping(file: TensorFile) -> TensorFile:
    """Skip the job's settings and generators, in a file that has one of these stacks' names."""
    keys = {
        key
        for pattern, keys in _BOOKKEEPING.items()
        if re.fullmatch(pattern, file.path.name)
        for key in keys.split()
    }
    if not keys:
        return file
    tensors, skipped = {}, dict(file.skipped)
    for name, tensor in file.tensors.items():
        parts = re.split(r"[./]", name)
        if at := next((n + 1 for n, part in enumerate(parts[:2]) if part in keys), 0):
            skipped[".".join(parts[:at])] = "the job's settings or random state, not a result"
        elif file.path.name.startswith("zero_pp") and parts[0] == "module" and tensor.shape == (0,):
            skipped[name] = "a placeholder: ZeRO-3 keeps the weight in a flat buffer"
        else:
            tensors[name] = tensor
    return replace(file, tensors=tensors, skipped=skipped)


def files_by_position(folder: Path, mesh: ProcessMesh | None) -> dict[int, dict[str, Path]]:
    """Each rank's files in a save of Megatron or DeepSpeed, under the names of rank 0's.

    Empty for any other folder.
    """
    matches = (re.fullmatch(p, path.name) for path in sorted(folder.iterdir()) for p in _POSITIONS)
    found = {folder / match[0]: match for match in matches if match}
    positions = {path: _numbers_in(match) for path, match in found.items()}
    stems = {path: _stem_of_rank_0(match) for path, match in found.items()}
    if not positions:
        return {}
    groups = dict.fromkeys(group for held in positions.values() for group in held)
    sizes = {g: 1 + max(held.get(g, 0) for held in positions.values()) for g in groups}
    if mesh is None:
        if math.prod(sizes.values()) != max(sizes.values()):
            raise DumpError(f"{folder}: its files are named by groups, not ranks: give the mesh")
        mesh = ProcessMesh.parse(f"ranks={max(sizes.values())}")
    dims = {group: _mesh_dims(folder, group, size, mesh) for group, size in sizes.items()}
    for dim, name in enumerate(mesh.dim_names):  # replicas share a file, and stages never do
        if name in _PP and mesh.shape[dim] > 1 and not any(dim in own for own in dims.values()):
            raise DumpError(
                f"{folder}: its files are of one pipeline stage, unlike the mesh {mesh}"
            )
    files = {}
    for rank in mesh.ranks:
        own = {group: _position(mesh, rank, dims[group]) for group in dims}
        files[rank] = {stems[p]: p for p, held in positions.items() if held.items() <= own.items()}
        # A lost file must not pass for a rank that has fewer tensors.
        if lost := set(stems.values()) - files[rank].keys():
            where = ", ".join(f"{group.replace('_', ' ')} {at}" for group, at in own.items())
            raise DumpError(
                f"{folder}: the file like {min(lost)} of rank {rank} ({where}) is missing"
            )
    return files


def _numbers_in(name: re.Match[str]) -> dict[str, int]:
    return {group: int(number) for group, number in name.groupdict().items() if number}


def _stem_of_rank_0(name: re.Match[str]) -> str:
    digits = {at for group in _numbers_in(name) for at in range(*name.span(group))}
    stem = "".join("0" if at in digits else c for at, c in enumerate(Path(name[0]).stem))
    return re.sub(r"(?<=pp_rank_)0+", "0", stem)  # these numbers are not padded


def _mesh_dims(folder: Path, group: str, size: int, mesh: ProcessMesh) -> Sequence[int]:
    """The dims of `mesh` that make up a group: by their names, or else by their sizes."""
    names = [name.lower() for name in mesh.dim_names]
    tp, pp, ep = ([n for n, name in enumerate(names) if name in kind] for kind in (_TP, _PP, _EP))
    rest = [n for n in range(mesh.ndim) if n not in tp + pp]
    named = {
        "tp": [tp],
        "pp": [pp],
        "ep": [ep],
        "pp_or_ep": [pp, ep],
        "mp": [pp + tp, tp],
        "dp": [rest, [n for n in rest if n not in ep]],
    }[group]
    # Failing that, the one dim of this size with a name that says nothing. Or the whole mesh, since
    # someone may have borrowed the file names for global ranks.
    unknown = [[n] for n in rest if n not in ep and names[n] != "dp" and mesh.shape[n] == size]
    for dims in [*named, *(unknown if len(unknown) == 1 else []), range(mesh.ndim)]:
        if math.prod(mesh.shape[dim] for dim in dims) == size:
            return dims
    raise DumpError(
        f"{folder}: its file names count {size} positions for {group.replace('_', ' ')}, and the "
        f"mesh {mesh} has no such dim. Name its dims dp, tp, pp and ep, with the sizes of the run, "
        "and see that no file is missing."
    )


def _position(mesh: ProcessMesh, rank: int, dims: Sequence[int]) -> int:
    position = 0
    for dim in dims:
        position = position * mesh.shape[dim] + mesh.coordinate(rank)[dim]
    return position
