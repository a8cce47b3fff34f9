"""parallelize: turn a single-device model and its optimizer into parallel ones, in place."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from simmesh.layout import ProcessMesh, as_mesh
from simmesh.nn import Layer
from simmesh.optim.optimizers import Optimizer
from simmesh.parallel.keys import LayerIndex
from simmesh.parallel.pipeline import split_into_stages
from simmesh.parallel.plan import PlanBase, all_or_nothing, left_out, replicate_the_rest
from simmesh.parallel.sharding import STAGES, AnyOptimizer
from simmesh.tensor.default_mesh import get_mesh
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
    """Make a single-device model and its optimizer parallel, in place, and return both.

    model: a Layer. After an error it has not changed.
    optimizer: one over the model's parameters, or None.
    mesh: with the dims that the configs use: "pp", "mp", "dp" and, for experts, "ep". By
        default it is the one that `set_mesh` was given.
    pp_config: `split_spec` is the name of a list of layers to deal out evenly over the stages, or
        {key: SplitPoint}. `global_spec` names layers that belong to no stage.
    mp_config: `parallelize_plan` is {key: a plan, or a list of plans}. A key is a regular
        expression for the whole name of a layer, or of its `.weight` or `.bias`.
    dp_config: `sharding_level` is 0, or the ZeRO stage 1 to 3, over `sharding_mesh_dim` ("dp").
        It does not split the data: `shard_dataloader` does.
    config: Paddle's form, one dict with any of the three above under their names.

    The configs are applied in the order pp, mp, dp, and what they leave alone is replicated.

    >>> model = sm.nn.Sequential(sm.nn.Linear(4, 8), sm.nn.ReLU(), sm.nn.Linear(8, 4))
    >>> optimizer = sm.optim.AdamW(1e-3, model.parameters())
    >>> model, optimizer = sm.parallelize(
    ...     model,
    ...     optimizer,
    ...     "dp=2,mp=2",
    ...     mp_config={"parallelize_plan": {"0": sm.ColWiseParallel(), "2": sm.RowWiseParallel()}},
    ...     dp_config={"sharding_level": 3},
    ... )
    >>> model[0].weight
    Tensor(float32 (4, 8) S0,S1 on dp=2,mp=2, requires_grad)
    """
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
    """The first half of `parallelize`: lay out `model` on `mesh`, in place, and return it.

    `config`, `dp_config`, `mp_config` and `pp_config` are as there.
    """
    configs = _configs(config, dp_config=dp_config, mp_config=mp_config, pp_config=pp_config)
    mesh = get_mesh() if mesh is None else mesh
    if mesh is None:
        raise ValueError("parallelize needs a mesh: give mesh='dp=2,mp=2', or call sm.set_mesh")
    mesh, staged = as_mesh(mesh), configs["pp_config"]
    with all_or_nothing(model):
        if staged:
            if "split_spec" not in staged:
                raise ValueError("pp_config needs a split_spec, such as 'model.layers'")
            split_into_stages(model, mesh, staged["split_spec"], staged.get("global_spec") or ())
        layers = LayerIndex(model)
        for key, plans in (configs["mp_config"].get("parallelize_plan") or {}).items():
            _apply(layers, mesh, key, plans)
        # In a pipeline, what belongs to no stage stays without a mesh, and so serves them all.
        if not staged:
            replicate_the_rest(model, mesh)
        _shard(model.all_parameters(), mesh, configs["dp_config"])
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
    """The second half of `parallelize`: shard `optimizer`, in place, and return it.

    `mesh`, `config`, `dp_config`, `mp_config` and `pp_config` are as there, and only `dp_config`
    counts. Without one, the optimizer is sharded as `parallelize_model` was told.
    """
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
    """Lay out `layer` on `process_mesh` by hand, in place. What is left alone is replicated.

    shard_fn: `shard_fn(name, sublayer, mesh)` is called on the layer and on all inside it.
    input_fn: `input_fn(args, mesh)` returns the arguments that each call of the layer gets.
    output_fn: `output_fn(output, mesh)` returns what each call gives.
    """
    mesh = as_mesh(process_mesh)
    with all_or_nothing(layer):
        if shard_fn:
            for name, sublayer in layer.named_sublayers(include_self=True):
                with _keeping_identities(sublayer):
                    shard_fn(name, sublayer, mesh)
        replicate_the_rest(layer, mesh)
    if input_fn:
        layer.register_forward_pre_hook(lambda _, args: _as_tuple(input_fn(args, mesh)))
    if output_fn:
        layer.register_forward_post_hook(lambda _, args, output: output_fn(output, mesh))
    return layer


@contextmanager
def _keeping_identities(*layers: Layer) -> Iterator[None]:
    """After `layer.weight = shard_tensor(layer.weight, ...)`, an optimizer still has the weight."""
    before = [
        (owner, name, tensor)
        for owner in layers
        for name, tensor in owner.own_tensors()
        if name in vars(owner)
    ]
    yield
    for owner, name, old in before:
        new = getattr(owner, name, None)
        if isinstance(new, Tensor) and new.process_mesh and new.shape == old.shape:
            old.value = new.value
            setattr(owner, name, old)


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


def _apply(layers: LayerIndex, mesh: ProcessMesh, key: str, given: Any) -> None:
    plans = given if isinstance(given, list | tuple) else [given]
    for plan in plans:
        if not isinstance(plan, PlanBase):
            raise ValueError(
                f"the key {key!r} has {plan!r}, not a plan such as ColWiseParallel() or an "
                "instance of your own subclass of sm.PlanBase"
            )
    for name, layer, only in layers.matching(key):
        if left_out(layer, mesh):
            continue
        # A plan's hooks work on the mesh of the layer's own pipeline stage.
        home = next((p.process_mesh for p in layer.all_parameters() if p.process_mesh), mesh)
        for plan in plans:
            try:
                with _keeping_identities(*layer.sublayers(include_self=True)):
                    _call(plan.apply, layer, home if _is_stage_of(mesh, home) else mesh, only)
            except ValueError as error:
                raise type(error)(f"the key {key!r}, at layer {name!r}: {error}") from None


def _call(
    apply: Callable[..., None], layer: Layer, mesh: ProcessMesh, only: list[str] | None
) -> None:
    """Paddle has had two forms of `apply`: with two flags, and later with a list of names."""
    arguments = inspect.signature(apply).parameters.values()
    if len(arguments) == 3 and all(a.kind is a.POSITIONAL_OR_KEYWORD for a in arguments):
        apply(layer, mesh, only or [])
    else:
        apply(layer, mesh, only != ["bias"], only != ["weight"])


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
