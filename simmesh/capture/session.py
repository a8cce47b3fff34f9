"""Follow a script through its first steps, whichever framework it uses.

A step begins when a model is called, or a backward pass starts, after an optimizer has stepped.
Weights are read only then, since ZeRO gathers them after the optimizer has returned.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from simmesh.capture.frameworks import Unsupported, is_tensor, needs_gradient, snapshot
from simmesh.capture.journal import JournalWriter, Settings
from simmesh.capture.layers import inputs_of, leaves
from simmesh.capture.masters import Segment, locate
from simmesh.capture.models import Models
from simmesh.capture.source import user_line
from simmesh.capture.watchdog import Watchdog
from simmesh.capture.weights import Weight, plain_weight
from simmesh.formats import read_tensors
from simmesh.formats.stored import Array
from simmesh.tensor.nested import dotted

DROPOUT_OFF = "Dropout was turned off."
COMPILATION_OFF = "Compilation was turned off: the models ran eagerly."
Clipping = tuple[float, str | None]
_PREFIXES = {"activation_gradient": "grad.", "gradient": "grad.", "update": "update."}


class Framework(Protocol):
    """What a session asks of PyTorch or Paddle."""

    layer_class: type

    def place(self) -> tuple[int, int]:
        """This process's rank, and how many there are."""

    def training(self) -> bool:
        """Whether a forward pass that starts now can be one of a step."""

    def optimized(self) -> list[Any] | None:
        """The tensors of all optimizers. None if the script has no optimizer."""

    def clipped(self, gradient: Any) -> Clipping:
        """The factor by which clipping has scaled it, and the line that did."""

    def assign(self, tensor: Any, value: Array) -> None:
        """Overwrite a weight."""


class _Copy(NamedTuple):
    """A tensor that an optimizer is about to step, and that is no model's."""

    tensor: Any
    value: Array
    gradient: Array
    clipped: Clipping


@dataclass
class _Step:
    number: int = 0
    backward_ran: bool = False
    stepped_at: str | None = None  # the optimizer's line, once it was called
    stepped: bool = False
    sealed: bool = False  # all of its gradients are taken
    gradients: set[str] = field(default_factory=set)
    copies: dict[int, _Copy] = field(default_factory=dict)  # by the tensor's id
    parameters: dict[str, Array] = field(default_factory=dict)  # before it, to locate the copies


class Session:
    """The recording of one process."""

    def __init__(self, settings: Settings, framework: Framework) -> None:
        self.settings, self.framework = settings, framework
        self._remarks: dict[tuple[str, str], dict[str, Any]] = {}
        self.drawn = 0  # random numbers, until the first weights are recorded
        self.restart()
        os.register_at_fork(after_in_child=self.restart)

    def restart(self) -> None:
        self.step, self.done, self.models = _Step(), False, Models()
        self.watchdog = Watchdog(self.settings.control)
        self.weights: dict[str, Weight] = {}  # those that this rank uses
        self.quiet = False  # the ops that run are our own
        self._journal: JournalWriter | None = None
        self._open: list[str | None] = []  # the layers that have been called and not yet returned
        self._forward: int | None = None  # the outermost of these calls, if it is recorded
        self._reached: set[int] = set()
        self._ids = itertools.count()
        self._segments: dict[int, list[tuple[str, Segment]]] = {}
        self._sample: Array | None = None

    @property
    def journal(self) -> JournalWriter:
        """Opened on first use, since a launcher or a data loader has nothing to say."""
        if self._journal is None:
            self._journal = JournalWriter(self.settings.folder, *self.framework.place())
            for (kind, _), fields in self._remarks.items():
                self._journal.log(kind, **fields)
            self.watchdog.start(self._journal, self.finish)
        return self._journal

    @property
    def in_forward(self) -> bool:
        return bool(self._open) and self._forward is not None

    def joined(self) -> None:
        """The process has become a rank. Whatever it did before was no part of the job."""
        if self._journal and (self._journal.rank, self._journal.world) != self.framework.place():
            self.watchdog.cancel()
            self._journal.close()
            for path in self._journal.path.parent.glob(f"{self._journal.path.stem}.*"):
                path.unlink()
            self.restart()
        self.journal  # noqa: B018

    def note(self, text: str) -> None:
        self._remark("note", text, text=text)

    def casts_to(self, dtype: str) -> None:
        """The script asks for this dtype. If it is promoted, it gets float64."""
        if ("cast", dtype) not in self._remarks:
            self._remark("cast", dtype, dtype=dtype, source=user_line())

    def scored(self, labels: Any, ignored: int) -> None:
        """A loss function was given these classes."""
        if self.weights and not self.done and self.framework.training():
            classes = _array(labels)
            values, counts = np.unique(classes[classes != ignored], return_counts=True)
            fields = {"values": values.tolist(), "counts": counts.tolist()}
            self.journal.log("labels", step=self.step.number, source=user_line(), **fields)

    def _remark(self, kind: str, key: str, **fields: Any) -> None:
        """Said once, and kept until there is a journal."""
        if (kind, key) not in self._remarks:
            self._remarks[kind, key] = fields
            if self._journal:
                self._journal.log(kind, **fields)

    def call(self, layer: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run a layer's forward pass, with its own hooks, and record it."""
        if not self._open:
            self._begin_forward(layer, args, kwargs)
        name = self.models.name(layer)
        wrapped = name in self._open  # a wrapper speaks for the layer in it
        self._open.append(name)
        try:
            output = run(layer, *args, **kwargs)
        finally:
            self._open.pop()
        if self._forward is not None and name is not None and not wrapped:
            self._returned(dotted(name, "out"), output)
        return output

    def backward(self, losses: Iterable[Any]) -> None:
        if self.step.stepped:
            self._next_step()
        self.step.backward_ran = True
        for loss in losses:
            if not self.done and is_tensor(loss) and all(length == 1 for length in loss.shape):
                self._add(loss, "loss", "loss", user_line(), call=next(self._ids), leaf="")

    def optimizer_steps(self, tensors: list[Any] | None) -> None:
        """An optimizer is about to step these tensors. None stands for all that there are."""
        if not self.step.backward_ran or self.step.sealed:
            return
        if self.done:
            self._stop()
        self.step.stepped, self.step.stepped_at = True, user_line()
        self.step.sealed = tensors is None
        with self._quietly():
            self._take_gradients(tensors)

    def finish(self) -> None:
        """The script is ending, perhaps before all the wanted steps."""
        if self._journal and not self.done and (self.step.stepped or self._stepped_by_hand()):
            self._next_step()
        if self._journal and not self.done:
            self.done = True
            self._journal.mark_done(self.step.number)

    def _begin_forward(self, layer: Any, args: Any, kwargs: Any) -> None:
        self._forward, training = None, self.framework.training()
        name = self.models.meet(layer, self.framework.layer_class) if training else None
        if name is None and self.models.name(layer) is None:
            return
        if self.step.stepped or self._stepped_by_hand():
            if self.done:
                self._stop()
            self._next_step()
        if name is None or self.done:
            return
        self._forward = next(self._ids)
        if self.step.number == 0:
            self._adopt(self.models.under(layer))
        fields = {"call": self._forward, "forward": self._forward}
        for key, tensor in inputs_of(args, kwargs):
            self._add(tensor, "input", dotted(name, "input"), user_line(), leaf=f".{key}", **fields)

    def _returned(self, stem: str, output: Any) -> None:
        call, source = next(self._ids), user_line()
        for key, tensor in leaves(output):
            if is_tensor(tensor):
                fields = {"call": call, "forward": self._forward, "leaf": key and f".{key}"}
                self._add(tensor, "activation", stem, source, **fields)
                if needs_gradient(tensor) and not tensor.is_leaf:
                    tensor.register_hook(partial(self._flowed, [self.step], stem, source, fields))

    def _flowed(
        self, due: list[_Step], stem: str, source: str | None, fields: dict[str, Any], gradient: Any
    ) -> None:
        """`due` is emptied, since a split backward pass comes by twice."""
        if due and due.pop() is self.step and gradient is not None:
            self.step.backward_ran = True
            if fields["forward"] not in self._reached:
                self._reached.add(fields["forward"])
                self.journal.log("reached", forward=fields["forward"])
            self._add(gradient, "activation_gradient", stem, source, **fields)

    def _adopt(self, weights: Iterable[Weight]) -> None:
        """Record the first values of those that are new."""
        new = [weight for weight in weights if weight.name not in self.weights]
        if self.drawn and not self.weights:
            self.journal.log("drawn", count=self.drawn)
        path = self.settings.weights
        given = read_tensors(path).tensors if path and new else {}
        with self._quietly():
            for weight in new:
                self.weights[weight.name] = weight
                if weight.name in given and weight.value() is not None:
                    self.framework.assign(weight.value(), given[weight.name].load())
                self._add(weight.value(), weight.role, weight.name, None, step=0)
        if new and self.framework.optimized() is None:
            self._sample = self._sampled()

    def _take_gradients(self, tensors: list[Any] | None) -> None:
        everyone = {id(tensor) for tensor in self.framework.optimized() or ()}
        known = self.models.weights.values()
        self._adopt(w for w in known if any(id(handle) in everyone for handle in w.handles))
        handles = {id(handle) for weight in self.weights.values() for handle in weight.handles}
        given = {id(tensor) for tensor in tensors or ()}
        for weight in self.weights.values():
            ids = {id(handle) for handle in weight.handles}
            # One that is in no optimizer has its own gradient, unless a copy stands for it.
            forgotten = not ids & everyone and everyone <= handles
            due = tensors is None or ids & given or forgotten
            if due and weight.name not in self.step.gradients and (found := weight.gradient()):
                self._add_gradient(weight.name, *found, self.framework.clipped(found.tensor))
        for tensor in tensors or ():
            if id(tensor) not in handles and tensor.grad is not None:
                if id(tensor) not in self._segments and not self.step.parameters:
                    self.step.parameters = self._parameters()
                clipped = self.framework.clipped(tensor.grad)
                copy = _Copy(tensor, _array(tensor), _array(tensor.grad), clipped)
                self.step.copies.setdefault(id(tensor), copy)

    def _parameters(self) -> dict[str, Array]:
        values = {w.name: w.value() for w in self.weights.values() if w.role == "parameter"}
        return {name: _array(value) for name, value in values.items() if value is not None}

    def _add_gradient(self, name: str, tensor: Any, start: int | None, clipped: Clipping) -> None:
        if name not in self.step.gradients:
            self.step.gradients.add(name)
            fields = {"start": start, "clipped": clipped[0], "clipped_at": clipped[1]}
            self._add(tensor, "gradient", name, None, **fields)

    def _take_gradients_of_copies(self) -> None:
        old, new = self.step.parameters, self._parameters()
        names = [name for name in old if name in new]
        for key, (tensor, before, gradient, clipped) in self.step.copies.items():
            if key not in self._segments:
                found = locate(
                    (before.ravel(), [old[name].ravel() for name in names]),
                    (_array(tensor).ravel(), [new[name].ravel() for name in names]),
                    [segment for each in self._segments.values() for _, segment in each],
                )
                self._segments[key] = [(names[segment.parameter], segment) for segment in found]
            for name, (at, length, _, start) in self._segments[key]:
                piece, whole = gradient.ravel()[at : at + length], length == new[name].size
                piece = piece.reshape(new[name].shape) if whole else piece
                self._add_gradient(name, piece, None if whole else start, clipped)
            if not self._segments[key]:  # no copy, but a parameter outside of any layer
                name = f"parameter{sum(not found for found in self._segments.values())}"
                self.weights[name] = plain_weight(name, tensor)
                self._add(before, "parameter", name, None, step=0)
                self._add_gradient(name, gradient, None, clipped)

    def _next_step(self) -> None:
        if not self.done:
            with self._quietly():
                if self.step.copies:
                    self._take_gradients_of_copies()
                for weight in self.weights.values():
                    source = self.step.stepped_at if weight.role == "parameter" else None
                    self._add(weight.value(), "update", weight.name, source)
        self.step = _Step(self.step.number + 1)
        if self.step.number == self.settings.steps and not self.done:
            self.done = True
            self.journal.mark_done(self.step.number)

    def _stepped_by_hand(self) -> bool:
        """A script without an optimizer has taken a step when its weights have changed."""
        if not self.step.backward_ran or self.framework.optimized() is not None:
            return False
        before, self._sample = self._sample, self._sampled()
        if before is None or np.array_equal(before, self._sample):
            return False
        self.note("The script has no optimizer, so its updates stand for its gradients.")
        return True

    def _sampled(self) -> Array:
        values = (w.value() for w in self.weights.values() if w.role == "parameter")
        return np.array([_array(v).astype(complex).sum() for v in values if v is not None])

    def _stop(self) -> None:
        """Here no rank needs another to finish its recording, so it is safe to wait for all."""
        self.journal.log("state", doing="stopped", source=user_line())
        self.watchdog.cancel()
        sys.stdout.flush()
        sys.stderr.flush()
        while not self.journal.all_are_done():
            time.sleep(0.02)
        os._exit(0)

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        before, self.quiet = self.quiet, True
        try:
            yield
        finally:
            self.quiet = before

    def _add(self, value: Any, role: str, stem: str, source: str | None, **fields: Any) -> None:
        name = _PREFIXES.get(role, "") + stem + fields.get("leaf", "")
        key = role in ("input", "parameter")  # these show where the ranks' pieces lie
        if not key and not any(fnmatchcase(name, glob) for glob in self.settings.only):
            return
        try:
            taken = snapshot(value)
        except Exception as error:  # no odd tensor may bring the job down
            why = str(error) if isinstance(error, Unsupported) else f"unreadable: {error!s:.80}"
            self.journal.log("skipped", name=name, why=why)
            return
        if taken is not None:
            fields = {"step": self.step.number, "source": source} | fields
            array = np.asarray(taken[0])
            if (
                role == "input"
                and self.settings.precision != "native"
                and "float" in array.dtype.name
            ):
                array = array.astype(np.float64)  # as every op that reads it does
            self.journal.add(array, taken[1], role=role, stem=stem, **fields)


def _array(tensor: Any) -> Array:
    taken = snapshot(tensor)
    return np.empty(0) if taken is None else np.asarray(taken[0])
