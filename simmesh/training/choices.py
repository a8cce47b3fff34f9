"""Discrete choices, and how one run follows another's.

An op chooses if it makes integers or booleans of floats (top-k, argmax, a comparison), or if it
declares a `branch` (ReLU, abs, maximum, a look from NumPy). Rounding can tip a close choice, and
then a whole token or term of the gradient differs. So the reference chooses by the parallel run's
operands. That may stand only where those are within rounding of its own: `replay.py` sees to it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simmesh.comm.device import to_host
from simmesh.comm.processes import world
from simmesh.comm.reductions import is_float, is_narrow
from simmesh.layout import NO_MESH
from simmesh.tensor import Tensor, context
from simmesh.tensor.dispatch import Op
from simmesh.tensor.distarray import DistArray
from simmesh.tensor.placing import move
from simmesh.tensor.random import dropout
from simmesh.tensor.tensor import derive
from simmesh.training.counterpart import Operands, counterpart
from simmesh.training.looking import seen, whole
from simmesh.training.watching import LOOK

Sites = Mapping[int, str]  # from a layer's id to the name under which its choices are kept
Turn = tuple[str, int]  # a site, and how many choices were made there before

_GIVE_UP = 8  # calls at one site without a counterpart, after which the runs have parted


def _site(sites: Sites, op: Op) -> str:
    """The innermost layer. Looks are kept apart: most are for a log, and only one run may log."""
    scopes = reversed(context.current().scopes)
    layer = next((sites[id(scope.owner)] for scope in scopes if id(scope.owner) in sites), "")
    return f"a look in {layer}" if op is LOOK else layer


def _deciding(op: Op, operands: Sequence[Tensor], result: Tensor | None = None) -> list[int]:
    """The operands that a choice is made by, largest first. None if the op makes no choice."""
    if op.branch is None and (result is None or result.dtype.kind not in "biu"):
        return []
    floats = [n for n, operand in enumerate(operands) if is_float(operand.dtype)]
    floats.sort(key=lambda n: -operands[n].size)
    if not floats or not operands[floats[-1]].size:  # as in an expert that got no rows
        return []
    return [n for n in floats if _spreads_to(operands[n].shape, operands[floats[0]].shape)]


def _spreads_to(shape: Sequence[int], other: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(other), strict=False)
    return len(shape) <= len(other) and all(length in (1, wanted) for length, wanted in pairs)


def _is_dropout(operands: Sequence[Tensor]) -> bool:
    return len(operands) == 3 and operands[1].ndim > 2 and context.is_inside(dropout)


class Recorder:
    """An interceptor that keeps the operands of every choice. It copies nothing."""

    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self.calls: list[tuple[str, list[DistArray]]] = []
        # Those without a mesh are mostly one rank's own, which only its process has.
        self._loose: list[tuple[str, list[DistArray]]] = []

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        result = op(*operands, **settings)
        if deciding := [1] if _is_dropout(operands) else _deciding(op, operands, result):
            kept = self._loose if result.value.mesh is NO_MESH else self.calls
            kept.append((_site(self._sites, op), [operands[n].value for n in deciding]))
        return result

    def gathered(self) -> tuple[dict[str, list[Operands]], dict[str, list[Operands]]]:
        """By site, and alike on every process: the calls on a mesh in order, and all calls."""
        copies = iter(seen([value for _, values in self.calls for value in values]))
        ordered: dict[str, list[Operands]] = defaultdict(list)
        for site, values in self.calls:
            ordered[site].append([whole(next(copies)) for _ in values])
        mine = [(site, list(map(whole, values))) for site, values in self._loose]
        distinct = {
            (site, tuple((array.shape, array.tobytes()) for array in arrays)): arrays
            for theirs in world().allgather(("the ranks' own choices",), mine)
            for site, arrays in theirs
        }
        pieces = defaultdict(list, {site: list(calls) for site, calls in ordered.items()})
        for key in sorted(distinct):
            pieces[key[0]].append(distinct[key])
        return ordered, pieces


class Choice(NamedTuple):
    """One call of an op that chooses."""

    op: Op
    own: list[np.ndarray]  # the deciding operands, as this run computed them
    used: list[np.ndarray]  # those that it chose by
    outcome: np.ndarray
    tipped: np.ndarray  # where the outcome is not what `own` would give

    @property
    def are_indices(self) -> bool:
        return self.op.branch is None and self.outcome.dtype.kind in "iu" and self.outcome.ndim > 0


class _Chooser:
    """An interceptor for a one-rank run, whose subclass says what each choice is to be."""

    def __init__(self, sites: Sites) -> None:
        self._sites, self._turns = sites, Counter[str]()
        self.choices: dict[Turn, Choice] = {}

    def _choose(self, turn: Turn, call: _Call, own: np.ndarray) -> Choice:
        raise NotImplementedError

    def _is_turned(self, turn: Turn, x: np.ndarray) -> bool:
        """Whether the other run had the first two axes of this dropout's input swapped."""
        raise NotImplementedError

    def __call__(self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any]) -> Tensor:
        if _is_dropout(operands):
            return op(*self._with_same_mask(op, *_on_one_mesh(operands)), **settings)
        result = None if op.branch else op(*operands, **settings)
        if deciding := _deciding(op, operands, result):
            operands, turn = _on_one_mesh(operands), self._next_turn(op)
            if all(map(_is_here, operands)):
                call = _Call(op, operands, settings, deciding)
                own = call.outcome(call.own) if result is None else _array(result)
                choice = self._choose(turn, call, own)
                # A twin that saw the reference's own values would show no noise after them.
                if op is not LOOK or choice.used is not choice.own:
                    self.choices[turn] = choice
                if choice.tipped.any() and result is not None:
                    return _holding(result, choice.outcome)
                if choice.tipped.any():
                    operands = call.tipped_by(choice)
        return op(*operands, **settings) if result is None else result

    def _next_turn(self, op: Op) -> Turn:
        site = _site(self._sites, op)
        self._turns[site] += 1
        return site, self._turns[site] - 1

    def _with_same_mask(self, op: Op, mask: Tensor, x: Tensor, zero: Tensor) -> tuple[Tensor, ...]:
        """A mask is drawn by position, so one drawn sequence first falls on other elements."""
        turn = self._next_turn(op)
        if _is_here(x) and self._is_turned(turn, _array(x)):
            turned = _array(mask).reshape(x.shape[1], x.shape[0], *x.shape[2:]).swapaxes(0, 1)
            mask = _holding(mask, np.ascontiguousarray(turned))
        return mask, x, zero


class Follower(_Chooser):
    """Chooses by the parallel run's operands, but for the elements that are `barred` at a turn."""

    def __init__(
        self,
        sites: Sites,
        recorded: tuple[dict[str, list[Operands]], dict[str, list[Operands]]],
        barred: Mapping[Turn, np.ndarray],
    ) -> None:
        super().__init__(sites)
        (self._ordered, self._pieces), self._barred = recorded, barred
        self._misses = Counter[str]()
        self.turned: set[Turn] = set()

    def _likely(self, site: str, count: int) -> Operands | None:
        return self._ordered[site][count] if count < len(self._ordered[site]) else None

    def _choose(self, turn: Turn, call: _Call, own: np.ndarray) -> Choice:
        site, used, barred = turn[0], None, self._barred.get(turn, np.zeros((), bool))
        if not barred.all() and barred.shape in ((), call.own[0].shape):
            pieces = self._pieces[site] if self._misses[site] < _GIVE_UP else []
            used = counterpart(call.own, self._likely(*turn), pieces)
            self._misses[site] = 0 if used else self._misses[site] + 1
        if used is None or all(theirs is mine for theirs, mine in zip(used, call.own, strict=True)):
            return Choice(call.op, call.own, used or call.own, own, np.zeros((), bool))
        used = [
            np.where(barred, mine, theirs) if mine.shape == barred.shape else theirs
            for theirs, mine in zip(used, call.own, strict=True)
        ]
        outcome = call.outcome(used)
        return Choice(call.op, call.own, used, outcome, outcome != own)

    def _is_turned(self, turn: Turn, x: np.ndarray) -> bool:
        def distance(theirs: np.ndarray) -> float:
            return np.abs(theirs - x, dtype=float).sum() if theirs.shape == x.shape else np.inf

        likely = self._likely(*turn)
        if (
            likely
            and likely[0].ndim > 2
            and distance(likely[0].swapaxes(0, 1)) < distance(likely[0])
        ):
            self.turned.add(turn)
        return turn in self.turned


class Repeater(_Chooser):
    """Makes the choices that a Follower made, in a second run of the same program."""

    def __init__(self, sites: Sites, first: Follower) -> None:
        super().__init__(sites)
        self._first = first

    def _choose(self, turn: Turn, call: _Call, own: np.ndarray) -> Choice:
        made = self._first.choices.get(turn)
        if made is None or [x.shape for x in made.own] != [x.shape for x in call.own]:
            return Choice(call.op, call.own, call.own, own, np.zeros((), bool))
        return made._replace(own=call.own, tipped=made.outcome != own)

    def _is_turned(self, turn: Turn, x: np.ndarray) -> bool:
        return turn in self._first.turned


class _Call:
    """An op and its operands, all of which this process holds whole."""

    def __init__(
        self, op: Op, operands: tuple[Tensor, ...], settings: dict[str, Any], deciding: list[int]
    ) -> None:
        self.op, self._operands, self._settings, self._deciding = op, operands, settings, deciding
        self.own = [_array(operands[n]) for n in deciding]

    def outcome(self, used: Sequence[np.ndarray]) -> np.ndarray:
        """What the op chooses, given these in place of its deciding operands."""
        given = dict(zip(self._deciding, used, strict=True))
        arrays = [given.get(n, _array(x)) for n, x in enumerate(self._operands)]
        if self.op.branch is None:
            tensors = (Tensor(DistArray.without_mesh(array)) for array in arrays)
            return _array(self.op(*tensors, **self._settings))
        wide = (x.astype(np.float32) if is_narrow(x.dtype) else x for x in arrays)
        return np.asarray(np.nan_to_num(self.op.branch(*wide, **self._settings)))

    def tipped_by(self, choice: Choice) -> tuple[Tensor, ...]:
        """The operands, moved across the kink where the choice is tipped, and only there."""
        operands = list(self._operands)
        for n, own, used in zip(self._deciding, self.own, choice.used, strict=True):
            moved = np.where(choice.tipped, used, own) if own.shape == choice.tipped.shape else used
            value = _holding(operands[n], moved).value
            operands[n] = derive([value], [operands[n]], lambda grad: [grad])[0]
        return tuple(operands)


def _on_one_mesh(operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Then only the process that has the rank holds them, and it alone may change them."""
    mesh = next((x.value.mesh for x in operands if x.process_mesh), NO_MESH)
    return tuple(
        x if x.process_mesh or mesh is NO_MESH else move(x, x.layout.met_on(mesh)) for x in operands
    )


def _is_here(x: Tensor) -> bool:
    return x.value.mesh.size == len(x.value.blocks.arrays) == 1


def _array(x: Tensor) -> np.ndarray:
    return to_host(x.value.blocks.arrays[0])


def _holding(x: Tensor, array: np.ndarray) -> Tensor:
    return Tensor(x.value.map(lambda _: array.astype(x.dtype)))
