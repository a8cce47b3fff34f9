"""Layer: parameters, sublayers and a `forward`, with the hooks that parallel plans attach."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from numpy.typing import DTypeLike

from simmesh.comm.device import require_gpu
from simmesh.comm.reductions import is_float
from simmesh.nn.parameters import Initializer, create_parameter
from simmesh.tensor import context
from simmesh.tensor.nested import dotted, named_leaves
from simmesh.tensor.tensor import Tensor, as_dtype, as_tensor

Hook = Callable[..., Any]


class Layer:
    """Subclass it and write `forward`.

    Attributes that are layers are its sublayers, and leaf tensors with `requires_grad` its
    parameters; so are those in lists, tuples and dicts.

    >>> class Residual(sm.nn.Layer):
    ...     def __init__(self):
    ...         self.inner = sm.nn.Linear(4, 4)
    ...
    ...     def forward(self, x):
    ...         return x + self.inner(x)
    >>> [name for name, _ in Residual().named_parameters()]
    ['inner.weight', 'inner.bias']
    """

    training = True
    # The parallel plans that have been applied to this layer.
    plans: tuple[object, ...] = ()
    # Whether each registered buffer is persistable.
    _buffers: Mapping[str, bool] = {}
    # Attributes in which a call leaves its results. They are no part of the layer's state.
    _results: tuple[str, ...] = ()
    _pre_hooks: tuple[Hook, ...] = ()
    _post_hooks: tuple[Hook, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with context.scope(self):
            for hook in self._pre_hooks:
                args, kwargs = hook(self, args, kwargs) or (args, kwargs)
            output = self.forward(*args, **kwargs)
            for hook in self._post_hooks:
                changed = hook(self, args, output)
                output = output if changed is None else changed
            return output

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and value.is_parameter:
            vars(value).setdefault("name", f"{self._full_name}.{name}")
        super().__setattr__(name, value)

    @cached_property
    def _full_name(self) -> str:
        """As in Paddle, the third RMSNorm that is made is "rms_norm_2"."""
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])", "_", type(self).__name__).lower()
        made = context.current().layers_made
        made[kind] += 1
        return f"{kind}_{made[kind] - 1}"

    def register_forward_pre_hook(self, hook: Hook, with_kwargs: bool = False) -> HookHandle:
        """`hook(layer, args)` may return new arguments. With `with_kwargs`, it is
        `hook(layer, args, kwargs)`, and may return `(args, kwargs)`."""

        def positional(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            changed = hook(layer, args)
            if changed is None:
                return None
            return changed if isinstance(changed, tuple) else (changed,), kwargs

        return HookHandle(self, "_pre_hooks", hook if with_kwargs else positional)

    def register_forward_post_hook(self, hook: Hook) -> HookHandle:
        """`hook(layer, args, output)` may return a new output."""
        return HookHandle(self, "_post_hooks", hook)

    def members(self) -> Iterator[tuple[str, Any]]:
        """The layers and tensors among the attributes, in the order in which they were set."""
        for name, value in vars(self).items():
            if name in self._results:
                continue
            if isinstance(value, (Layer, Tensor)):
                yield name, value
            elif isinstance(value, (list, tuple, dict)):
                yield from named_leaves(value, name)

    def named_children(self) -> list[tuple[str, Layer]]:
        return [(name, member) for name, member in self.members() if isinstance(member, Layer)]

    def named_sublayers(
        self, prefix: str = "", include_self: bool = False
    ) -> list[tuple[str, Layer]]:
        """Every layer inside this one, parents first. One that is shared has its first name."""
        found: dict[int, tuple[str, Layer]] = {}

        def visit(name: str, layer: Layer) -> None:
            if id(layer) not in found:
                found[id(layer)] = name, layer
                for key, child in layer.named_children():
                    visit(dotted(name, key), child)

        visit(prefix, self)
        return list(found.values())[0 if include_self else 1 :]

    def sublayers(self, include_self: bool = False) -> list[Layer]:
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def create_parameter(
        self,
        shape: Sequence[int],
        attr: Initializer | None = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Tensor:
        """`sm.nn.create_parameter`, as Paddle's layers call it. Assign it to an attribute."""
        return create_parameter(
            shape, dtype, attr=attr, is_bias=is_bias, default_initializer=default_initializer
        )

    def register_buffer(self, name: str, tensor: Any, persistable: bool = True) -> None:
        """Keep `tensor` as the attribute `name`: state that is not trained, like a running mean.

        `to` moves and casts it, and `state_dict` has it if it is `persistable`.
        """
        if not name or "." in name or (hasattr(self, name) and name not in self._buffers):
            raise ValueError(f"a buffer needs a name of its own, with no dot, and not {name!r}")
        self._buffers = {**self._buffers, name: persistable}
        setattr(self, name, None if tensor is None else as_tensor(tensor).detach())

    def own_tensors(self) -> list[tuple[str, Tensor]]:
        """The parameters, buffers and constants of this layer itself."""
        tensors = [(name, t) for name, t in self.members() if isinstance(t, Tensor)]
        return [(name, t) for name, t in tensors if t.node is None or name in self._buffers]

    def named_tensors(self, persistable_only: bool = False) -> dict[str, Tensor]:
        """Those of all the layers, by name. A tied one comes once, under its first name."""
        names: dict[Tensor, str] = {}
        for prefix, layer in self.named_sublayers(include_self=True):
            for name, tensor in layer.own_tensors():
                if not persistable_only or layer._buffers.get(name, True):
                    names.setdefault(tensor, dotted(prefix, name))
        return {name: tensor for tensor, name in names.items()}

    def state_dict(self) -> dict[str, Tensor]:
        """Every parameter, persistable buffer and constant, by name."""
        return self.named_tensors(persistable_only=True)

    def all_parameters(self) -> list[Tensor]:
        """The parameters, however they were frozen."""
        return [tensor for tensor in self.named_tensors().values() if tensor.is_parameter]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """`stop_gradient = True` leaves one in, as in Paddle. `requires_grad = False` does not."""
        tensors = self.named_tensors().items()
        return [(n, t) for n, t in tensors if t.is_parameter and (t.requires_grad or t.stopped)]

    def parameters(self) -> list[Tensor]:
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Every tensor that is not a parameter, whether it was registered or only assigned."""
        return [(name, t) for name, t in self.named_tensors().items() if not t.is_parameter]

    def buffers(self) -> list[Tensor]:
        return [buffer for _, buffer in self.named_buffers()]

    def set_state_dict(self, values: Mapping[str, Any]) -> None:
        """Give every parameter a new global value. Each keeps its layout."""
        own = self.state_dict()
        absent = [name for name, _ in self.named_parameters() if name not in values]
        unknown = [name for name in values if name not in own]
        if absent or unknown:
            raise ValueError(f"the values lack {absent}, and the layer has no {unknown}")
        for name, value in values.items():
            if (shape := tuple(getattr(value, "shape", own[name].shape))) != own[name].shape:
                raise ValueError(f"{name} is {own[name]}, but its new value has shape {shape}")
        for name, value in values.items():
            own[name].set_value(value)

    def to(self, device: str | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move parameters and registered buffers to "cpu" or "cuda", or cast floats, in place."""
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f'the device is {device!r}, but must be "cpu" or "cuda"')
        if device == "cuda":
            require_gpu()
        for layer in self.sublayers(include_self=True):
            for name, tensor in layer.own_tensors():
                if tensor.is_parameter or name in layer._buffers:
                    if dtype is not None and is_float(tensor.dtype):
                        tensor.value = tensor.value.astype(as_dtype(dtype))
                    if device is not None:
                        tensor.value = tensor.value.on_device(device == "cuda")
        return self

    def train(self, training: bool = True) -> Self:
        for layer in self.sublayers(include_self=True):
            layer.training = training
        return self

    def eval(self) -> Self:
        return self.train(False)

    def __repr__(self) -> str:
        lines = [f"{name}: {tensor.value}" for name, tensor in self.own_tensors()]
        lines += [f"{name}: {child!r}" for name, child in self.named_children()]
        body = "".join(f"\n{line}".replace("\n", "\n  ") for line in lines)
        return type(self).__name__ + body


class HookHandle:
    """A registered hook."""

    def __init__(self, layer: Layer, kind: str, hook: Hook) -> None:
        self._layer, self._kind, self._hook = layer, kind, hook
        setattr(layer, kind, (*getattr(layer, kind), hook))

    def remove(self) -> None:
        hooks = getattr(self._layer, self._kind)
        setattr(self._layer, self._kind, tuple(hook for hook in hooks if hook is not self._hook))
