"""parallelize: turn a single-device model and its optimizer into parallel ones, in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from simmesh.layout import ProcessMesh, as_mesh
from simmesh.nn import Layer
from simmesh.optim.optimizers import Optimizer
from simmesh.parallel.pipeline import split_into_stages
from simmesh.parallel.plan import Plan, all_or_nothing, layout_on, matching, put
from simmesh.parallel.sharding import STAGES, AnyOptimizer
from simmesh.tensor.tensor import Tensor

AnyLayer = TypeVar("AnyLayer", bound=Layer)
Config = Mapping[str, Any] | None

_OPTIONS = {
    "dp_config": ("sharding_level", "sharding_mesh_dim"),
    "mp_config": ("parallelize_plan",),
    "pp_config": ("split_spec", "global_spec"),
}


def parallelize(
    model: AnyLayer,
    optimizer: AnyOptimizer | None = None,
    mesh: ProcessMesh | str | None = None,
    config: Config = None,
    *,
    dp_config: Config = None,
    mp_config: Config = None,
    pp_config: Config = None,
) -> tuple[AnyLayer, AnyOptimizer | None]:
    """`parallelize_model`, and then `parallelize_optimizer` if there is an optimizer."""
    configs = _configs(config, dp_config=dp_config, mp_config=mp_config, pp_config=pp_config)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ValueError(f"the second argument is the optimizer, not {optimizer!r}: write mesh=...")
    parallelize_model(model, mesh, configs)
    return model, optimizer and parallelize_optimizer(optimizer, mesh, configs)


def parallelize_model(
    model: AnyLayer,
    mesh: ProcessMesh | str | None = None,
    config: Config = None,
    *,
    dp_config: Config = None,
    mp_config: Config = None,
    pp_config: Config = None,
) -> AnyLayer:
    """Apply pp, then mp, then dp, and replicate what is left. After an error nothing has changed.

    pp_config: `split_spec`, and `global_spec` for layers that belong to no stage.
    mp_config: `parallelize_plan`, from a regular expression for layers' names to plans.
    dp_config: `sharding_level` 0 to 3, over `sharding_mesh_dim` ("dp"). It does not shard the data.
    """
    configs = _configs(config, dp_config=dp_config, mp_config=mp_config, pp_config=pp_config)
    if mesh is None:
        raise ValueError("parallelize needs a mesh, such as mesh='dp=2,mp=2'")
    mesh, staged = as_mesh(mesh), configs["pp_config"]
    with all_or_nothing(model):
        if staged:
            if "split_spec" not in staged:
                raise ValueError("pp_config needs a split_spec, such as 'model.layers'")
            split_into_stages(model, mesh, staged["split_spec"], staged.get("global_spec") or ())
        for key, plans in (configs["mp_config"].get("parallelize_plan") or {}).items():
            _apply(model, mesh, key, plans)
        # In a pipeline, what belongs to no stage stays without a mesh, and so serves them all.
        for parameter in [] if staged else model.parameters():
            put(parameter, layout_on(parameter, mesh))
        _shard(model.parameters(), mesh, configs["dp_config"])
    return model


def parallelize_optimizer(
    optimizer: AnyOptimizer,
    mesh: ProcessMesh | str | None = None,
    config: Config = None,
    *,
    dp_config: Config = None,
    mp_config: Config = None,
    pp_config: Config = None,
) -> AnyOptimizer:
    """Shard the optimizer as `dp_config` says; without one, as `parallelize_model` was told."""
    configs = _configs(config, dp_config=dp_config, mp_config=mp_config, pp_config=pp_config)
    if all(parameter.process_mesh is None for parameter in optimizer.parameters):
        raise ValueError("the optimizer's parameters are on no mesh: call parallelize_model first")
    _shard(optimizer.parameters, None if mesh is None else as_mesh(mesh), configs["dp_config"])
    return optimizer


def shard_layer(
    layer: AnyLayer,
    process_mesh: ProcessMesh | str,
    shard_fn: Callable[[str, Layer, ProcessMesh], None] | None = None,
    input_fn: Callable[[tuple[Any, ...], ProcessMesh], Any] | None = None,
    output_fn: Callable[[Any, ProcessMesh], Any] | None = None,
) -> AnyLayer:
    """Call `shard_fn(name, sublayer, mesh)` on the layer and all inside it; replicate the rest."""
    mesh = as_mesh(process_mesh)
    with all_or_nothing(layer):
        if shard_fn:
            for name, sublayer in layer.named_sublayers(include_self=True):
                with _keeping_identities(sublayer):
                    shard_fn(name, sublayer, mesh)
        for parameter in layer.parameters():
            put(parameter, layout_on(parameter, mesh))
    if input_fn:
        layer.register_forward_pre_hook(lambda _, args: _as_tuple(input_fn(args, mesh)))
    if output_fn:
        layer.register_forward_post_hook(lambda _, args, output: output_fn(output, mesh))
    return layer


@contextmanager
def _keeping_identities(layer: Layer) -> Iterator[None]:
    """After `layer.weight = shard_tensor(layer.weight, ...)`, an optimizer still has the weight."""
    before = {name: tensor for name, tensor in layer.own_tensors() if name in vars(layer)}
    yield
    for name, old in before.items():
        new = getattr(layer, name, None)
        if isinstance(new, Tensor) and new.process_mesh and new.shape == old.shape:
            old.value = new.value
            setattr(layer, name, old)


def _as_tuple(args: Any) -> Any:
    return tuple(args) if isinstance(args, list) else args


def _configs(config: Config, **keywords: Config) -> dict[str, Mapping[str, Any]]:
    """Paddle's `config` dict and the keywords as one dict, with every option checked."""
    given = {name: value for name, value in (config or {}).items() if value}
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise ValueError(f"config has {unknown[0]!r}, but knows only {', '.join(_OPTIONS)}")
    if twice := [name for name in given if keywords[name]]:
        raise ValueError(f"{twice[0]} is given both in config and as a keyword: give it once")
    configs = {name: given.get(name) or keywords[name] or {} for name in _OPTIONS}
    for name, options in configs.items():
        if unknown := [option for option in options if option not in _OPTIONS[name]]:
            raise ValueError(
                f"{name} has {unknown[0]!r}, but knows only {', '.join(_OPTIONS[name])}"
            )
    return configs


def _apply(model: Layer, mesh: ProcessMesh, key: str, plans: Any) -> None:
    for name, layer, only in matching(model, key):
        # A plan's hooks work on the mesh of the layer's own pipeline stage.
        home = next((p.process_mesh for p in layer.parameters() if p.process_mesh), mesh)
        for plan in plans if isinstance(plans, list | tuple) else [plans]:
            if not isinstance(plan, Plan):
                raise ValueError(
                    f"the key {key!r} has {plan!r}, not a plan such as ColWiseParallel()"
                )
            try:
                plan.apply(layer, home if _is_stage_of(mesh, home) else mesh, only)
            except ValueError as error:
                raise type(error)(f"the key {key!r}, at layer {name!r}: {error}") from None


def _is_stage_of(mesh: ProcessMesh, other: ProcessMesh) -> bool:
    return "pp" in mesh.dim_names and other in mesh.sub_meshes("pp")


def _shard(parameters: list[Tensor], mesh: ProcessMesh | None, options: Mapping[str, Any]) -> None:
    level = options.get("sharding_level") or 0
    level = int(level) if level in ("0", "1", "2", "3") else level  # Paddle takes both
    if level not in (0, *STAGES):
        raise ValueError(f"sharding_level is {level!r}, but must be 0, 1, 2 or 3")
    dim = options.get("sharding_mesh_dim")
    if level or (dim is not None and mesh is not None):
        stage = STAGES[level or 1]("dp" if dim is None else dim, mesh)
        stage.shard([p for p in parameters if level and p.process_mesh is not None])
