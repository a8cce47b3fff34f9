"""Where one tensor's pieces were put."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from simmesh.compare.evidence import Suspect
from simmesh.compare.roles import Holder
from simmesh.compare.tiling import Tiling
from simmesh.formats.stored import Shape

if TYPE_CHECKING:  # a dump that fits by name and shape needs none of these
    from simmesh.compare.align.arrangement import Arrangement
    from simmesh.compare.diagnoses import Cause


@dataclass(frozen=True)
class View:
    """What is kept of a tensor for those that follow: a layout's `tiling`, or an `arrangement`.

    searched: its own values gave it. follows: the tensors whose values did.
    """

    shape: Shape
    shapes: Mapping[Holder, Shape]
    tiling: Tiling | None = None
    arrangement: Arrangement | None = None
    searched: bool = False
    follows: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Placed:
    """The pieces under the views that come nearest, the best first, and that best `view`.

    There are no `suspects` if the pieces cannot be put together. `fault` is then what a search
    by value saw, or None if it found nothing of the reference in them.
    """

    suspects: list[Suspect] = field(default_factory=list)
    view: View | None = None
    fault: Cause | None = None

    @property
    def error(self) -> float:
        return self.suspects[0].errors.whole if self.suspects else float("inf")

    @property
    def matches(self) -> bool:
        return bool(self.suspects) and self.suspects[0].matches

    @property
    def within_reach(self) -> bool:
        """Whether rounding could be all that is off."""
        return self.matches or any(s.reach.allow(s.errors) for s in self.suspects[:1])
