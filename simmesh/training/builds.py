"""What `simmesh verify` gives to a built-in scenario, and what it gets back."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from simmesh.layout import ProcessMesh
from simmesh.training.scenario import Build


@dataclass(frozen=True)
class Options:
    """The command's flags. A model's size follows `mesh`, in the one-rank run too."""

    mesh: ProcessMesh
    steps: int = 5
    dtype: str = "float32"
    inputs: Path | None = None
    sequence_parallel: bool = False
    sharding_level: int = 0
    micro_batches: int = 1
    shrink: bool = False

    def size_of(self, *dims: str) -> int:
        """How many ranks lie along these dims together, of which the mesh may lack some."""
        return math.prod(self.mesh.get_dim_size(dim) for dim in dims if dim in self.mesh.dim_names)


class Builds(NamedTuple):
    parallel: Build
    reference: Build | None = None
    notes: Sequence[str] = ()  # where the model is not quite what the user named
