"""What a tensor is to its run. In a dump of format 1, only a gradient's name tells."""

import re
from typing import NamedTuple

from simmesh.formats.stored import Role

_GRADIENT = re.compile(
    r"^(?:main_|w)?grad(?:ient)?s?(?:$|[\W_])|[\W_](?:main_)?grad(?:ient)?s?$", re.I
)
STEP_PREFIX = re.compile(r"^step\d+[./]")

GRADIENTS: tuple[Role, ...] = ("gradient", "activation_gradient")
WEIGHTS: tuple[Role, ...] = ("parameter", "buffer")
OUTCOMES: tuple[Role, ...] = ("gradient", "update")


class Holder(NamedTuple):
    """A piece of a tensor: the rank that has it, its name there, and which of that layer's calls.

    A gradient or an update has the holder of the piece that it belongs to.
    """

    rank: int
    label: str = ""
    call: int = 1


def gradient_of(name: str) -> str | None:
    """ "w" for `grad.w` or `w.grad`. None for a name that is not a gradient's."""
    rest, found = _GRADIENT.subn("", name, count=1)
    return rest if found else None


def stem(name: str) -> str:
    """What a weight's name shares with those of its gradients, in every step."""
    name = STEP_PREFIX.sub("", name)
    return gradient_of(name) or name


def role_by_name(name: str) -> Role:
    return "activation" if gradient_of(name) is None else "gradient"
