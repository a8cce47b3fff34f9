"""The folder that `simmesh record` writes.

Each process appends its tensors to `rank<N>.<pid>.bin`, and one JSON object a line to
`rank<N>.<pid>.jsonl`, so what a killed job wrote can still be read. An event has a `kind`:

    start       rank, world
    tensor      role, stem, leaf, step, call, forward, source, dtype, shape, offset, claim, ...
    reached     forward: a backward pass came to that call of the model
    collective  the fields of `Collective`
    mesh        shape, names, ranks
    note        text
    skipped     name, why
    narrow      dtype, source: where a tensor stayed narrow in spite of the promotion
    cast        dtype, source: where the script first asked for a narrow dtype
    labels      step, source, values, counts: the classes that a loss function was given
    drawn       count: how many random numbers it drew before its first step
    state       the fields of `State`
    done        steps: all that was wanted is recorded
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from simmesh.formats.limits import parse_json
from simmesh.formats.notes import checked_claim
from simmesh.formats.spans import Span, dense
from simmesh.formats.stored import (
    Array,
    Claim,
    DumpError,
    Origin,
    Stored,
    TensorFile,
    checked_shape,
    dtype_named,
    reading,
)
from simmesh.layout.mesh import MAX_RANKS

FORMAT = 1
MANIFEST = "recording.json"
JOURNALS = "rank*.*.jsonl"

Event = dict[str, Any]
_FIELDS: dict[str, dict[str, Any]] = {
    "tensor": {"role": str, "stem": str, "step": int, "dtype": str, "source": str | None},
    "collective": {"op": str, "members": list, "bytes": int, "step": int},
    "reached": {"forward": int},
    "mesh": {"shape": list, "names": list | None, "ranks": list},
    "note": {"text": str},
    "skipped": {"name": str, "why": str},
    "narrow": {"dtype": str, "source": str | None},
    "cast": {"dtype": str, "source": str | None},
    "labels": {"step": int, "source": str | None, "values": list, "counts": list},
    "drawn": {"count": int},
}
_ITEMS = {"members": int, "ranks": int, "shape": int, "names": str}  # of the fields that are lists
_SIGNS_OF_USE = ("activation", "gradient")
_ORDER = "input parameter buffer activation loss activation_gradient gradient update".split()  # noqa: SIM905


@dataclass(frozen=True)
class Collective:
    """A call as one rank entered it.

    group, members: the process group's name, and its global ranks.
    peer: the other end of a send or recv, or the root of a broadcast, as a global rank.
    holds: the gradient that the buffer was filled from, if it is one.
    """

    op: str
    group: str
    members: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    step: int
    source: str | None = None
    peer: int | None = None
    holds: str | None = None


@dataclass(frozen=True)
class State:
    """What a rank was last seen doing. `idle` is out of the framework, as in a sleep.

    asleep: it waits, and none of its threads is at work.
    """

    doing: Literal["running", "waiting", "idle", "stopped", "exited", "failed"] = "running"
    source: str | None = None
    asleep: bool = False


@dataclass
class Journal:
    """The events of one process. `catch_up` reads those that were added since the last call."""

    path: Path
    rank: int = 0
    world: int = 1
    steps: int | None = None  # None until it is done
    state: State = field(default_factory=State)
    collectives: list[Collective] = field(default_factory=list)
    events: dict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    _position: int = 0

    def catch_up(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._position)
            text = file.read()
        whole = text[: text.rfind(b"\n") + 1]  # the writer may be, or have died, in mid-line
        self._position += len(whole)
        with reading(self.path):
            for line in whole.splitlines():
                event = parse_json(line.decode(), len(line))
                self._add(event.pop("kind"), event)

    def _add(self, kind: str, event: Event) -> None:
        if kind == "start":
            self.rank, self.world = checked_shape([event["rank"], event["world"]])
            if not self.rank < self.world <= MAX_RANKS:
                raise DumpError(f"it claims to be rank {self.rank} of {self.world}")
        elif kind == "done":
            self.steps = int(event["steps"])
        elif kind == "state":
            self.state = State(**event)
        elif kind == "collective":
            self.collectives.append(Collective(**_with_tuples(_checked(kind, event))))
            self.state = State()
        else:
            self.events[kind].append(_checked(kind, event))

    @property
    def step(self) -> int:
        """The step that it is in."""
        return int(self.events["tensor"][-1]["step"]) if self.events["tensor"] else 0

    def tensors(
        self, steps: int, unclip: bool = True, without: Set[str] = frozenset()
    ) -> TensorFile:
        """What the first `steps` computed, in order.

        unclip: undo the gradients' clipping. without: weights to leave out, with their updates.
        """
        with reading(self.path):
            skipped = {event["name"]: event["why"] for event in self.events["skipped"]}
            return TensorFile(
                self.path, dict(self._tensors(steps, unclip, without)), skipped=skipped
            )

    def _tensors(self, steps: int, unclip: bool, without: Set[str]) -> Iterator[tuple[str, Stored]]:
        # A forward pass that no backward pass followed, such as a trial, is no part of a step.
        kept = {None, *(event["forward"] for event in self.events["reached"])}
        events = [e for e in self.events["tensor"] if e["step"] < steps]
        events = [e for e in events if e.get("forward") in kept and e["stem"] not in without]
        calls: dict[tuple[int, str], dict[int, int]] = defaultdict(dict)
        layers: dict[str, tuple[int, str | None]] = {}
        for event in events:
            if "call" in event:
                numbers = calls[event["step"], event["stem"]]
                numbers.setdefault(event["call"], len(numbers) + 1)
            if event["role"] == "activation":
                layers.setdefault(_layer(event["stem"]), (len(layers), event["source"]))

        def order(event: Event) -> tuple[int, int, int]:
            place = layers.get(_layer(event["stem"]), (-1, None))[0]
            backwards = event["role"] in ("gradient", "update")
            return event["step"], _ORDER.index(event["role"]), -place if backwards else 0

        data, latest = Span.of(self.path.with_suffix(".bin")), {}
        for event in sorted(events, key=order):
            role, step, name = event["role"], event["step"], event["stem"]
            tensor, prefix = _stored(data, event), f"step{step}/" if step else ""
            if "call" in event:
                name = numbered(name, calls[step, name][event["call"]]) + event["leaf"]
            source = event["source"] or layers.get(_layer(name), (0, None))[1]
            origin = Origin(role, None, step, source)
            if role in ("parameter", "buffer"):
                latest[name] = tensor
            elif role == "activation_gradient":
                origin, name = replace(origin, of=prefix + name), f"grad.{name}"
            elif role == "gradient":
                origin, name = replace(origin, of=name, start=event.get("start")), f"grad.{name}"
                if unclip and event.get("clipped", 1) != 1:
                    tensor = replace(tensor, load=partial(_divided, tensor, event["clipped"]))
            elif role == "update":  # the journal has the new value
                if name not in latest:
                    continue
                latest[name], tensor = tensor, _update(tensor, latest[name])
                origin, name = replace(origin, of=name), f"update.{name}"
            yield prefix + name, replace(tensor, origin=origin)


@dataclass
class Recording:
    """A job's journals, and what it was started with."""

    folder: Path
    command: str
    precision: str
    journals: dict[Path, Journal] = field(default_factory=dict)

    def catch_up(self) -> None:
        for path in sorted(self.folder.glob(JOURNALS)):
            self.journals.setdefault(path, Journal(path)).catch_up()

    @property
    def ranks(self) -> dict[int, Journal]:
        """A launcher may run the model too, as its own rank 0. The larger job counts."""
        ordered = sorted(self.journals.values(), key=lambda j: (j.rank, j.steps or 0))
        return {journal.rank: journal for journal in ordered if journal.world == self.world}

    @property
    def world(self) -> int:
        return max((journal.world for journal in self.journals.values()), default=0)

    @property
    def done(self) -> bool:
        """Whether the ranks that write to this folder have all finished."""
        return bool(self.journals) and all(j.steps is not None for j in self.ranks.values())

    @property
    def steps(self) -> int:
        """How many steps each of them has finished with."""
        return min(map(self.steps_of, self.ranks), default=0)

    def steps_of(self, rank: int) -> int:
        return (self.ranks[rank].steps or 0) if rank in self.ranks else 0

    @property
    def step(self) -> int:
        """The step that the slowest rank is in."""
        return min((journal.step for journal in self.ranks.values()), default=0)

    def idle_weights(self) -> dict[int, set[str]]:
        """Those that a rank holds in layers that only others run, as a pipeline's stages may."""
        used = {
            rank: {_layer(e["stem"]) for e in j.events["tensor"] if e["role"] in _SIGNS_OF_USE}
            for rank, j in self.ranks.items()
        }
        anywhere, idle = set().union(*used.values()), {}
        for rank, journal in self.ranks.items():
            unused, names, changed = anywhere - used[rank], set[str](), set[str]()
            tensors = journal.tensors(self.steps).tensors.values() if unused else ()
            for tensor in tensors:
                origin = tensor.origin
                if origin and origin.role == "update" and _layer(origin.of or "") in unused:
                    (changed if tensor.load().any() else names).add(origin.of or "")
            idle[rank] = names - changed
        return idle

    def events(self, kind: str) -> list[Event]:
        return [event for journal in self.ranks.values() for event in journal.events[kind]]


def is_recording(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path, MANIFEST).is_file()


def read_recording(folder: str | os.PathLike[str]) -> Recording:
    path = Path(folder, MANIFEST)
    with reading(path):
        manifest = json.loads(path.read_bytes())
        newer = manifest["format"] > FORMAT
        recording = Recording(Path(folder), manifest["command"], manifest["precision"])
    if newer:
        raise DumpError(f"{folder}: a newer simmesh recorded it: upgrade simmesh")
    recording.catch_up()
    return recording


def numbered(stem: str, call: int) -> str:
    """The name for a layer's first, second, ... call: `out`, `out#2`."""
    return stem if call == 1 else f"{stem}#{call}"


def difference(after: Array, before: Array) -> Array:
    """How a weight changed. A cache that grew has no such thing, and stands for itself."""
    if after.shape != before.shape:
        return after
    wide = _update_dtype(after.dtype)
    with np.errstate(invalid="ignore"):  # a mask of infinities that stays as it is
        change = np.asarray(np.subtract(after, before, dtype=wide, casting="unsafe"))
    change[after == before] = 0
    return change


def _update_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype("int64" if dtype.kind in "biu" else dtype if dtype.itemsize > 2 else "float32")


def _update(after: Stored, before: Stored) -> Stored:
    dtype = _update_dtype(after.dtype) if after.shape == before.shape else after.dtype
    return replace(after, dtype=dtype, load=lambda: difference(after.load(), before.load()))


def _divided(tensor: Stored, factor: float) -> Array:
    return np.asarray(tensor.load().astype(_update_dtype(tensor.dtype)) / factor, tensor.dtype)


def _layer(stem: str) -> str:
    return stem.rpartition(".")[0]


def _checked(kind: str, event: Event) -> Event:
    fits = [isinstance(event[key], kinds) for key, kinds in _FIELDS[kind].items()]
    fits += [isinstance(item, of) for key, of in _ITEMS.items() for item in event.get(key) or ()]
    if not all(fits):
        raise DumpError(f"a field of a {kind!r} event is of the wrong type")
    return event


def _with_tuples(fields: Event) -> Event:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}


def _stored(data: Span, event: Event) -> Stored:
    shape, dtype = checked_shape(event["shape"]), dtype_named(event["dtype"])
    span = data.part(event["offset"], math.prod(shape) * dtype.itemsize)
    claim = event["claim"] and checked_claim(Claim(**_with_tuples(event["claim"])))
    return replace(dense(span, shape, dtype), claim=claim)
