"""Tell a session what a PyTorch script does."""

import os
import socket
import sys
import weakref
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_step

from simmesh.capture.frameworks import current_rank, local, mesh_ranks, recomputing
from simmesh.capture.journal import Settings
from simmesh.capture.patching import AfterImport, around
from simmesh.capture.pytorch.gradients import GradientTracker
from simmesh.capture.pytorch.mode import RecordingMode
from simmesh.capture.pytorch.promotion import admit_float64_to_deepspeed, promote_python_calls
from simmesh.capture.pytorch.switches import turn_off_compilation, turn_off_dropout
from simmesh.capture.session import Clipping, Session
from simmesh.capture.source import frames
from simmesh.formats.stored import Array

# torch.distributed.pipelining learns shapes from a forward and backward pass on junk.
_REHEARSALS = {"_forward_metadata_inference", "_shape_inference"}


class PyTorch:
    """See `session.Framework`."""

    layer_class: type = torch.nn.Module

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.tracker = GradientTracker()

    def place(self) -> tuple[int, int]:
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        world = int(os.environ.get("WORLD_SIZE", 1))
        return (current_rank() or 0) % world, world

    def training(self) -> bool:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return False
        return not any(frame.f_code.co_name in _REHEARSALS for frame in frames(sys._getframe()))

    def optimized(self) -> list[Any] | None:
        found = [tensor for optimizer in self.optimizers for tensor in _tensors(optimizer)]
        return found if self.optimizers else None

    def clipped(self, gradient: Any) -> Clipping:
        return self.tracker.factor(local(gradient)), self.tracker.clipped_at

    def assign(self, tensor: Any, value: Array) -> None:
        target = local(tensor).detach()
        wide = value if value.dtype.kind in "biuc" else value.astype("float64")
        if target.numel() == value.size:
            target.copy_(torch.from_numpy(wide).view(target.shape))


def install(settings: Settings, after_import: AfterImport) -> None:
    framework = PyTorch()
    session = Session(settings, framework)
    _follow_passes(session, framework)
    _follow_optimizers(session, framework, after_import)
    if dist.is_available():
        _follow_groups(session)
        if settings.loopback:
            _listen_on_loopback()
    turn_off_dropout(session.note)
    turn_off_compilation(session.note, after_import)
    if settings.precision != "native":
        promote_python_calls(session.casts_to)
        after_import("deepspeed", partial(admit_float64_to_deepspeed, settings.precision == "twin"))
    RecordingMode(session, framework.tracker).__enter__()  # for the life of the process


def _tensors(optimizer: Any) -> list[Any]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def _follow_passes(session: Session, framework: PyTorch) -> None:
    # Not a global forward hook: that fires before a module's own, which may still reduce.
    @around(torch.nn.Module, "_call_impl")
    def call(run: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recomputing():
            return run(module, *args, **kwargs)
        framework.tracker.stop()
        return session.call(module, run, args, kwargs)

    @around(torch.autograd, "backward")
    def backward(run: Any, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if recomputing():
            return run(tensors, *args, **kwargs)  # type: ignore[no-any-return]
        framework.tracker.stop()
        session.backward(tensors if isinstance(tensors, list | tuple) else [tensors])
        run(tensors, *args, **kwargs)
        if not session.done:
            framework.tracker.start(session.weights.values())


def _follow_optimizers(session: Session, framework: PyTorch, after_import: AfterImport) -> None:
    @around(torch.optim.Optimizer, "__init__")
    def create(run: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        run(optimizer, *args, **kwargs)
        framework.optimizers.add(optimizer)

    def steps(optimizer: Any) -> None:
        session.optimizer_steps(_tensors(optimizer))
        framework.tracker.active = False

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return steps(optimizer)

        def closure_then_step() -> Any:
            loss = closure()
            steps(optimizer)
            return loss

        return args[:1], kwargs | {"closure": closure_then_step}

    def follow_deepspeed() -> None:
        # ZeRO hands its inner optimizer flat buffers, a few at a time.
        @around(sys.modules["deepspeed.runtime.engine"].DeepSpeedEngine, "_take_model_step")
        def step(run: Any, *args: Any, **kwargs: Any) -> Any:
            session.optimizer_steps(None)
            return run(*args, **kwargs)

    before_step(before)
    after_step(lambda *_: setattr(framework.tracker, "active", True))
    after_import("deepspeed.runtime.engine", follow_deepspeed)


def _follow_groups(session: Session) -> None:
    c10d = dist.distributed_c10d

    @around(c10d, "_update_default_pg")
    def join(run: Any, group: Any) -> None:
        run(group)
        if group is not None:
            session.joined()

    @around(dist, "destroy_process_group")
    def leave(run: Any, group: Any = None) -> None:
        if group is None and session.step.stepped:  # a correct job can hang in its teardown
            session.finish()
        run(group)

    @around(dist.device_mesh.DeviceMesh, "__init__")
    def create(run: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
        run(mesh, *args, **kwargs)
        if dist.is_initialized() and mesh.size() == dist.get_world_size():
            described = {"shape": tuple(mesh.shape), "names": mesh.mesh_dim_names}
            session.journal.log("mesh", **described, ranks=mesh_ranks(mesh))


def _listen_on_loopback() -> None:
    """PyTorch's store listens on every address, unless it is handed a socket."""

    @cache
    def listener(port: int) -> int:
        return socket.create_server(("127.0.0.1", port)).detach()

    @around(sys.modules["torch.distributed.rendezvous"], "TCPStore")
    def store(run: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_master"):
            kwargs["master_listen_fd"] = listener(kwargs["port"])
        return run(*args, **kwargs)
