"""What a tensor's name and origin say: its role, its call, and the tensor that it belongs to."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from simmesh.compare.roles import STEP_PREFIX, gradient_of
from simmesh.formats.stored import Role, Stored

# What DDP, torch.compile, FSDP, activation checkpointing and Paddle's DataParallel add to names.
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_layers"}
_CALL = re.compile(r"#(\d{1,9})(?=\.|$)")


class Parsed(NamedTuple):
    """`step1/grad.mlp.out#2` has the `stem` `step1/grad.mlp.out`, and the `label` `mlp.out`.

    kind: all that tells it from the other tensors of its label, but for the call.
    """

    stem: str
    call: int
    label: str
    kind: tuple[str, Role | None]
    of: str | None


def parse(name: str, tensor: Stored, of: str | None = None) -> Parsed:
    """`of` stands in for that of the tensor's origin."""
    call, step = _CALL.search(name), STEP_PREFIX.match(name)
    of = of or (tensor.origin and tensor.origin.of) or gradient_of(name)
    role = of and (tensor.origin.role if tensor.origin else "gradient")
    label = _CALL.sub("", STEP_PREFIX.sub("", of or name))
    kind = step[0] if step else "", role or None
    return Parsed(_CALL.sub("", name), int(call[1]) if call else 1, label, kind, of or None)


def roles_of(tensors: Mapping[str, Stored]) -> dict[str, Role]:
    """As recorded. Otherwise a gradient goes by its name, and what has one is a parameter."""
    roles: dict[str, Role] = {}
    for name, tensor in tensors.items():
        if tensor.origin:
            roles[name] = tensor.origin.role
        elif (of := gradient_of(name)) is None:
            roles.setdefault(name, "activation")
        else:
            roles[name], subject = "gradient", tensors.get(of)
            if subject and not subject.origin and subject.shape:
                roles[of] = "parameter"
    return roles


def unwrapped(name: str) -> str:
    step = STEP_PREFIX.match(name)
    parts = name[step.end() if step else 0 :].split(".")
    return (step[0] if step else "") + ".".join(part for part in parts if part not in _WRAPPERS)


def renamed(name: str, rules: Mapping[str, tuple[str, ...]], once: bool = False) -> list[str]:
    """The name under each rule in turn, or only `once`. A fused tensor gets several.

    A rule replaces its text at the start, or after a dot as in `grad.`. Each `*` in it stands for
    one part of a name, and is handed on to the `*` of the replacement.
    """
    names = [name]
    for old, news in rules.items():
        pattern = r"(?:^|(?<=[./]))" + "([^.]*)".join(map(re.escape, old.split("*")))
        before, names = names, []
        for each in before:
            if found := re.search(pattern, each):
                head, tail = each[: found.start()], each[found.end() :]
                names += [head + _filled(new, found.groups()) + tail for new in news]
                if once:
                    return names
            else:
                names.append(each)
    return names


def _filled(template: str, parts: tuple[str, ...]) -> str:
    first, *rest = template.split("*")
    return first + "".join(part + text for part, text in zip(parts, rest, strict=False))


def likely_order(name: str) -> tuple[int, list[int | str]]:
    """For files that keep none: inputs, layers upwards, the loss, gradients downwards, a norm."""
    if gradient_of(name):
        stage, direction = 5 if name.endswith("norm") else 4, -1
    else:
        marks = (r"^(input|label|ids|embed)", r"\d", r"^(?!.*loss)", "")
        stage, direction = next(i for i, mark in enumerate(marks) if re.search(mark, name)), 1
    parts = re.split(r"(\d+)", name)
    return stage, [direction * int(part) if i % 2 else part for i, part in enumerate(parts)]
