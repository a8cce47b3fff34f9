"""A made-up training step, dealt out to ranks by plain NumPy in the ways that real stacks do."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from hypothesis import strategies as st

from simmesh.dumps.check import check
from simmesh.formats.stored import Origin, TensorFile, in_memory
from simmesh.layout import ProcessMesh
from tests.compare.cases import BF16, normal, rounded_differently

BATCH, LENGTH, WIDTH, LAYERS = 4, 12, 16, 2
HEIGHTS = {"q": 16, "k": 8, "v": 8}
FOREIGN = {"layers": "blocks", "attn": "mixer", "norm": "ln", "weight": "kernel"}


@dataclass(frozen=True)
class Stack:
    dp: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1  # each stage numbers its layers from 0
    samples: str = "plain"
    tokens: str = "plain"
    weights: str = "rows"
    micro_batches: int = 1
    sequence_first: bool = False
    foreign: bool = False
    roles: bool = True
    dtype: object = "float32"
    seed: int = 0

    @property
    def mesh(self):
        return ProcessMesh.parse(f"pp={self.pp},dp={self.dp},cp={self.cp},tp={self.tp}")

    def reference(self):
        shapes = {}
        for layer in range(LAYERS):
            shapes[f"layers.{layer}.norm.weight"] = (WIDTH,)
            shapes |= {f"layers.{layer}.attn.{n}.weight": (h, WIDTH) for n, h in HEIGHTS.items()}
        weights = list(shapes)
        for layer in range(LAYERS):
            for name in ("norm.out", "attn.out", "out"):
                shapes[f"layers.{layer}.{name}"] = (BATCH, LENGTH, WIDTH)
        shapes |= {f"grad.{name}": shapes[name] for name in reversed(weights)}
        drawn = enumerate(shapes.items())
        run = {name: normal([self.seed, n], shape, self.dtype) for n, (name, shape) in drawn}
        return run | {name: np.ones(WIDTH, self.dtype) for name in weights if "norm" in name}

    def result(self):
        """What a correct run computes, before it is dealt out. Weights are copies."""
        computed = {n: a for n, a in self.reference().items() if "out" in n or "grad" in n}
        return self.reference() | {name: rounded_differently(a) for name, a in computed.items()}

    def deal(self, run):
        """{rank: {the rank's name: piece}}."""
        return {rank: self._held(run, *self.mesh.coordinate(rank)) for rank in self.mesh.ranks}

    def _held(self, run, stage, d, c, t):
        held, own = {}, np.array_split(range(LAYERS), self.pp)[stage]
        for name, array in run.items():
            layer = int(name.partition("layers.")[2][0])
            if layer not in own:
                continue
            local = name.replace(f"layers.{layer}", f"layers.{layer - own[0]}")
            if array.ndim == 3:
                for call, piece in enumerate(self._activation(array, d, c), 1):
                    held[local + f"#{call}" * (call > 1)] = piece
            elif array.ndim == 1:
                held[local] = array
            elif self.weights not in ("fused", "grouped"):
                held[local] = self._weight(array, d, t)
            elif ".q." in name:
                groups = 2 if self.weights == "grouped" else 1
                parts = (run[name.replace(".q.", f".{part}.")] for part in HEIGHTS)
                shards = [np.split(p, self.tp)[t].reshape(groups, -1, WIDTH) for p in parts]
                held[local.replace(".q.", ".qkv.")] = np.hstack(shards).reshape(-1, WIDTH)
        return {self._spelled(name): np.array(piece) for name, piece in held.items()}

    def _spelled(self, name):
        return ".".join(FOREIGN.get(p, p) for p in name.split(".")) if self.foreign else name

    def _activation(self, array, d, c):
        for axis, order, size, at in ((0, self.samples, self.dp, d), (1, self.tokens, self.cp, c)):
            indices = np.arange(array.shape[axis])
            chunks = np.array_split(indices, 2 * size)
            mine = {
                "plain": np.split(indices, size)[at],
                "reversed": np.split(indices, size)[-1 - at],
                "strided": indices[at::size],
                "zigzag": np.concatenate([chunks[at], chunks[-1 - at]]),
            }
            array = array.take(mine[order], axis)
        calls = np.split(array, self.micro_batches)
        return [call.swapaxes(0, 1) for call in calls] if self.sequence_first else calls

    def _weight(self, array, d, t):
        if self.weights == "flat":  # of the tp shard, with zeros at the end
            flat = np.append(np.split(array, self.tp)[t], np.zeros(self.dp - 1, array.dtype))
            return np.array_split(flat, self.dp)[d]
        if self.weights == "padded":
            return np.split(np.pad(array, [(0, 4), (0, 0)]), self.tp)[t]
        if self.weights == "repeated":
            return np.split(array, max(self.tp // 2, 1))[t // 2]
        if self.weights == "interleaved":
            return np.vstack([np.split(half, self.tp)[t] for half in np.split(array, 2)])
        piece = np.split(array, self.tp, int(self.weights == "columns"))[t]
        return piece.T if self.weights == "transposed" else piece

    def check(self, ranks, reference=None, **options):
        files = {rank: self._file(held) for rank, held in ranks.items()}
        mesh = None if "layout" in options else self.mesh
        return check(self._file(reference or self.reference()), files, mesh, **options)

    def _file(self, run):
        def origin(name):
            if name.startswith("grad."):
                return Origin("gradient", name.removeprefix("grad."))
            return Origin("activation" if "out" in name else "parameter")

        tensors = {name: in_memory(array) for name, array in run.items()}
        if self.roles:
            tensors = {name: replace(t, origin=origin(name)) for name, t in tensors.items()}
        return TensorFile(Path("made up"), tensors)


WEIGHTS = "rows columns transposed fused grouped interleaved flat padded repeated".split()  # noqa: SIM905

stacks = st.builds(
    Stack,
    dp=st.sampled_from([1, 2]),
    cp=st.sampled_from([1, 2, 3]),
    tp=st.sampled_from([1, 2, 4]),
    pp=st.sampled_from([1, 2]),
    samples=st.sampled_from(["plain", "strided", "reversed"]),
    tokens=st.sampled_from(["plain", "zigzag", "strided"]),
    weights=st.sampled_from(WEIGHTS),
    micro_batches=st.sampled_from([1, 2]),
    sequence_first=st.booleans(),
    foreign=st.booleans(),
    roles=st.booleans(),
    dtype=st.sampled_from(["float64", "float32", BF16]),
    seed=st.integers(0, 999),
).filter(lambda stack: 1 < stack.mesh.size <= 12)
