"""Tell a session what a Paddle script does."""

import inspect
import math
import weakref
from dataclasses import asdict
from typing import Any

import paddle
from paddle.nn import functional

from simmesh.capture.journal import Settings
from simmesh.capture.paddle.promotion import promote
from simmesh.capture.patching import AfterImport, around
from simmesh.capture.session import COMPILATION_OFF, DROPOUT_OFF, Clipping, Session
from simmesh.capture.source import user_line
from simmesh.formats.recording import Collective
from simmesh.formats.stored import Array

# Each of paddle.distributed.stream's functions: the place of the tensor that a rank brings to it.
_COLLECTIVES = {
    "all_reduce": ("all_reduce", 0),
    "all_gather": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 1),
    "alltoall": ("all_to_all", 1),
    "alltoall_single": ("all_to_all", 1),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "scatter": ("scatter", 0),
    "gather": ("gather", 0),
    "send": ("send", 0),
    "recv": ("recv", 0),
}


class Paddle:
    """See `session.Framework`."""

    layer_class: type = paddle.nn.Layer

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.in_backward = False

    def place(self) -> tuple[int, int]:
        return paddle.distributed.get_rank(), paddle.distributed.get_world_size()

    def training(self) -> bool:
        return bool(paddle.in_dynamic_mode() and paddle.is_grad_enabled())

    def optimized(self) -> list[Any] | None:
        found = [tensor for optimizer in self.optimizers for tensor in _tensors(optimizer)]
        return found if self.optimizers else None

    def clipped(self, gradient: Any) -> Clipping:
        return 1.0, None  # Paddle clips inside the optimizer

    def assign(self, tensor: Any, value: Array) -> None:
        tensor.set_value(paddle.to_tensor(value.astype("float64")).astype(tensor.dtype))


def install(settings: Settings, after_import: AfterImport) -> None:
    framework = Paddle()
    session = Session(settings, framework)
    _follow_passes(session, framework)
    _follow_optimizers(session, framework)
    _follow_collectives(session)
    _turn_off_dropout_and_compilation(session)
    if settings.precision != "native":
        promote(session.casts_to)


def _tensors(optimizer: Any) -> list[Any]:
    entries = getattr(optimizer, "_parameter_list", None) or ()
    return [t for each in entries for t in (each["params"] if isinstance(each, dict) else [each])]


def _follow_passes(session: Session, framework: Paddle) -> None:
    @around(paddle.nn.Layer, "__call__")
    def call(run: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        session.watchdog.ops += 1
        if framework.in_backward:  # recomputed
            return run(layer, *args, **kwargs)
        return session.call(layer, run, args, kwargs)

    def backward(run: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if framework.in_backward:
            return run(tensors, *args, **kwargs)
        session.backward(tensors if isinstance(tensors, list | tuple) else [tensors])
        framework.in_backward = True
        try:
            return run(tensors, *args, **kwargs)
        finally:
            framework.in_backward = False

    around(paddle.Tensor, "backward")(backward)
    around(paddle.autograd, "backward")(backward)


def _follow_optimizers(session: Session, framework: Paddle) -> None:
    followed = set()

    def step(run: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        session.optimizer_steps(_tensors(optimizer))
        return run(optimizer, *args, **kwargs)

    def create(kind: type, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = object.__new__(kind)
        framework.optimizers.add(optimizer)
        if kind not in followed:  # most have a `step` of their own
            followed.add(kind)
            around(kind, "step", "minimize")(step)
        return optimizer

    paddle.optimizer.Optimizer.__new__ = staticmethod(create)  # AdamW skips its base's __init__


def _follow_collectives(session: Session) -> None:
    """Those that Python calls, and DataParallel's. A reshard's are made in C++, out of sight."""

    def log(op: str, brought: Any, group: Any, peer: int | None) -> None:
        world = tuple(range(paddle.distributed.get_world_size()))
        tensors = brought if isinstance(brought, list | tuple) else [brought]
        count = sum(math.prod(tensor.shape) for tensor in tensors)
        call = Collective(
            op,
            str(group.id if group else 0),
            tuple(group.ranks) if group else world,
            tuple(tensors[0].shape) if len(tensors) == 1 else (count,),
            tensors[0].dtype.name.lower() if tensors else "",
            count * tensors[0].element_size() if tensors else 0,
            session.step.number,
            user_line(),
            peer,
        )
        session.watchdog.ops += 1
        if len(call.members) > 1:
            session.journal.log("collective", **asdict(call))

    def follow(name: str, op: str, place: int) -> None:
        @around(paddle.distributed.communication.stream, name)
        def communicate(run: Any, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(run).bind(*args, **kwargs).arguments
            peer = given.get("src", given.get("dst"))
            log(op, list(given.values())[place], given.get("group"), peer)
            return run(*args, **kwargs)

    for name, (op, place) in _COLLECTIVES.items():
        follow(name, op, place)

    due: dict[int, Any] = {}  # the DataParallel layers that the next backward pass will reduce

    @around(paddle.DataParallel, "forward")
    def forward(run: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if paddle.is_grad_enabled() and getattr(layer, "grad_need_sync", False):
            due[id(layer)] = layer
        return run(layer, *args, **kwargs)

    def backward(run: Any, *args: Any, **kwargs: Any) -> Any:
        while due:  # its buckets are filled in C++, and are logged as one
            layer = due.popitem()[1]
            trained = [each for each in layer.parameters() if not each.stop_gradient]
            log("all_reduce", trained, getattr(layer, "group", None), None)
        return run(*args, **kwargs)

    around(paddle.Tensor, "backward")(backward)
    around(paddle.autograd, "backward")(backward)

    @around(paddle.distributed, "barrier")
    def barrier(run: Any, group: Any = None) -> None:
        log("barrier", [], group, None)
        run(group)

    @around(paddle.distributed, "init_parallel_env")
    def join(run: Any, *args: Any, **kwargs: Any) -> Any:
        group = run(*args, **kwargs)
        session.joined()
        return group

    @around(paddle.distributed.ProcessMesh, "__init__")
    def create(run: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        run(mesh, *args, **kwargs)
        ranks = list(map(int, mesh.process_ids))
        if len(ranks) == paddle.distributed.get_world_size():
            session.journal.log("mesh", shape=mesh.shape, names=mesh.dim_names, ranks=ranks)


def _turn_off_dropout_and_compilation(session: Session) -> None:
    def as_in_evaluation(run: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(run).bind(*args, **kwargs)
        call.apply_defaults()
        if call.arguments["training"] and call.arguments.get("p", call.arguments.get("dropout_p")):
            session.note(DROPOUT_OFF)
        call.arguments["training"] = False
        return run(*call.args, **call.kwargs)

    dropouts = ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
    around(functional, *dropouts, "scaled_dot_product_attention")(as_in_evaluation)

    @around(paddle.jit, "to_static")
    def stay_dynamic(run: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        session.note(COMPILATION_OFF)
        return function or (lambda decorated: decorated)
