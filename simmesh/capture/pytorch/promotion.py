"""Run unmodified PyTorch code in float64, where rounding hides no bug."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.modules import module
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from simmesh.capture.patching import around

aten = torch.ops.aten
WIDER = dict.fromkeys([torch.float16, torch.bfloat16, torch.float32], torch.float64)
WIDER[torch.complex64] = torch.complex128
_asked_for: set[Any] = set()  # the dtypes that the script has named so far


def widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(WIDER[value.dtype]) if value.dtype in WIDER else value
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return [widened(each) for each in value]
    return value


def narrow_dtype(func: Any, args: Any, kwargs: Any) -> Any:
    """The one that the op is asked for, if any."""
    if func is aten.view.dtype:  # that one reads bytes as they are
        return None
    return next(filter(_is_narrow_dtype, (*args, *kwargs.values())), None)


def with_wide_dtypes(args: Any, kwargs: Any) -> tuple[Any, Any]:
    _asked_for.update(filter(_is_narrow_dtype, (*args, *kwargs.values())))
    wide = [WIDER[each] if _is_narrow_dtype(each) else each for each in args]
    return wide, {key: WIDER[v] if _is_narrow_dtype(v) else v for key, v in kwargs.items()}


def _is_narrow_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype) and value in WIDER


@cache
def _aliased(func: Any) -> tuple[frozenset[int | str], frozenset[int | str]]:
    """The positions and names of the arguments that an op views or writes, and of the latter."""
    marked = [(i, a) for i, a in enumerate(func._schema.arguments) if a.alias_info]
    everything = frozenset(key for i, a in marked for key in (i, a.name))
    return everything, frozenset(k for i, a in marked if a.alias_info.is_write for k in (i, a.name))


def rounds_to(func: Any, args: Any, kwargs: Any, in_model: bool) -> str | None:
    """The dtype of a tensor that the op writes, if that could not be promoted.

    In the model, an array that comes in from NumPy may be a custom kernel's result.
    """
    for key in [0] if in_model and func is aten.lift_fresh.default else _aliased(func)[1]:
        value = args[key] if isinstance(key, int) and key < len(args) else kwargs.get(key)
        if (dtype := getattr(value, "dtype", None)) in WIDER:
            return dtype_name(dtype)
    return None


def run_promoted(func: Any, args: Any, kwargs: Any, draw_in: Any = None) -> Any:
    """Narrow tensors, as from a file or another thread, are widened where an op only reads them.

    draw_in: the dtype in which to draw random numbers, if not float64.
    """
    if func is aten.lift_fresh.default:
        return widened(args[0])
    aliased = _aliased(func)[0]
    args = [each if i in aliased else widened(each) for i, each in enumerate(args)]
    kwargs = {key: each if key in aliased else widened(each) for key, each in kwargs.items()}
    if draw_in and torch.Tag.nondeterministic_seeded in func.tags:
        return _draw_narrow(func, args, kwargs, draw_in)
    if func._schema.name == "aten::_grouped_mm":
        return _grouped_matmul(*args, **kwargs)
    return func(*args, **kwargs)


def _draw_narrow(func: Any, args: Any, kwargs: Any, dtype: Any) -> Any:
    """A seed gives other numbers in float64, and a twin needs the same data as its run."""
    name = func.overloadpacket.__name__
    if name in ("rand", "randn", "rand_like", "randn_like", "normal") and "out" not in kwargs:
        names = {argument.name for argument in func._schema.arguments}
        if "dtype" in names and kwargs.get("dtype") in (None, torch.float64):
            return func(*args, **kwargs | {"dtype": dtype}).double()
    if name.endswith("_") and args[0].dtype == torch.float64:
        return args[0].copy_(func(args[0].to(torch.float32), *args[1:], **kwargs))
    return func(*args, **kwargs)


def _grouped_matmul(
    a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The experts' matmul has no float64 kernel. `offs` are the ends of the groups."""
    if offs is None:
        return a @ b
    ends = offs.tolist()
    groups = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if a.ndim == b.ndim:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    if a.ndim == 3:
        return _grouped_matmul(b.T, a.mT, offs).T
    out = a.new_zeros(len(a), b.shape[-1])
    for group, weight in zip(groups, b, strict=True):
        out[group] = a[group] @ weight
    return out


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def promote_python_calls(casts_to: Callable[[str], None]) -> None:
    """Cover what the dispatcher never sees."""
    torch.set_default_dtype(torch.float64)
    around(torch, "set_default_dtype")(lambda run, dtype: _asked_for.add(dtype))

    _device_constructors()  # `with torch.device(...)` must know the two as they are now

    @around(torch, "tensor", "as_tensor")
    def from_numbers(run: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") in WIDER:  # they would be rounded first, and widened after
            kwargs["dtype"] = WIDER[kwargs["dtype"]]
        return run(*args, **kwargs)

    @around(torch.Tensor, "float")
    def to_float(run: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # In a float32 script this is no copy, and what is written to it must reach the tensor.
        same = tensor.dtype == torch.float64 and not _asked_for & {torch.float16, torch.bfloat16}
        return tensor if same else run(tensor, *args, **kwargs)

    @around(torch.Tensor, "type")
    def name_type(run: Any, *args: Any, **kwargs: Any) -> Any:
        answer = run(*args, **kwargs)  # Megatron's optimizers take only the names that they know
        return answer.replace("Double", "Float") if isinstance(answer, str) else answer

    @around(torch.autocast, "__enter__")
    def autocast(run: Any, context: Any) -> Any:
        if context._enabled:  # it leaves float64 alone
            casts_to(dtype_name(context.fast_dtype))
        return run(context)

    @around(torch, "load")
    def load(run: Any, *args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return _widen_in_place(run(*args, **kwargs))

    @around(torch.amp.GradScaler, "__init__")
    def create_scaler(run: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
        run(scaler, *args, **kwargs)
        scaler._enabled = False

    def widen_weight(layer: Any, name: str, tensor: Any) -> None:
        _widen_in_place(tensor)

    module.register_module_parameter_registration_hook(widen_weight)
    module.register_module_buffer_registration_hook(widen_weight)


def admit_float64_to_deepspeed(twin: bool) -> None:
    """It checks dtypes against lists. ZeRO-3's is lifted only for a twin, which sends nothing."""
    accelerator = sys.modules["deepspeed.accelerator"].get_accelerator()
    around(accelerator, "supported_dtypes")(lambda run: [*run(), torch.float64])
    zero3 = sys.modules["deepspeed.runtime.zero.partition_parameters"]

    @around(zero3.InsertPostInitMethodToModuleSubClasses, "_set_dtype")
    def set_dtype(run: Any, partitioner: Any, config: Any, dtype: Any) -> None:
        run(partitioner, config, torch.float32 if twin and dtype == torch.float64 else dtype)


def _widen_in_place(tree: Any) -> Any:
    def widen(tensor: Any) -> None:
        if tensor.dtype in WIDER and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            tensor.data = widened(tensor.data)

    tree_map_only(torch.Tensor, widen, tree)
    if isinstance(tree, torch.nn.Module):
        tree.double()
    return tree
