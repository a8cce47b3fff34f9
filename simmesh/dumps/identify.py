"""Which of the reference's tensors each tensor of a rank stands for, where names do not tell.

Weights come first, since they are equal in both runs. What they show about a layer's name then
holds for its constants and outputs. Whatever is still nameless is looked up by its own values.
Nothing is accepted here: a tensor that is paired is then measured like any other.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from simmesh.compare.align.landmarks import Index, as_numbers, signature
from simmesh.compare.align.locate import locate
from simmesh.compare.evidence import stored_precision
from simmesh.compare.measure import as_index, indexable, probes
from simmesh.compare.tiling import lengths_of
from simmesh.formats.precision import is_exact
from simmesh.formats.stored import Array, Shape, Stored

_PLAIN = 0.2  # with so many of its landmarks in one tensor, a piece is plainly of that one
_WHOLE = 0.7  # and with so many, of little else
_FAINT = 4  # a resemblance with so many times fewer landmarks than the best
_LEAST_LIMIT = 1e-4  # pairing may be more lenient than measuring, which then says what is off
_SAMPLE = 1024
_SOME = frozenset([-1])  # a part, where it does not matter which

Key = tuple[int, str]  # a rank, and its label for a tensor
Targets = dict[Key, list[str]]
Path = tuple[str, ...]
Layer = tuple[int, Path]  # a rank, and the parts of its name for a layer


@dataclass(frozen=True)
class Side:
    """One file's first step, by label. A dump without roles has all of it under `weights`."""

    weights: dict[str, Stored]
    gradients: dict[str, Stored]
    outputs: dict[str, list[Stored]]  # one for each call


def identify(reference: Side, ranks: Mapping[int, Side]) -> Targets:
    """The reference's labels for each of the ranks'. One that is left out keeps its own."""
    lookup = _Lookup({label: [tensor] for label, tensor in reference.weights.items()}, len(ranks))
    groups = {
        (rank, label): found
        for rank, side in ranks.items()
        for label, found in lookup.groups(side.weights).items()
    }
    targets: Targets = {}
    for key, found in groups.items():
        if found and all(len(group) == 1 for group in found):
            labels = [label for (label,) in found]
            targets[key] = [key[1]] if key[1] in labels else labels
    sure = dict(targets)
    _by_layer(targets, sure, ranks, reference, "weights")
    if _unheld(reference.weights, targets):
        sure |= _by_gradient(targets, sure, reference, ranks)
        targets |= sure
        _by_layer(targets, sure, ranks, reference, "weights")
        _share_names(targets, sure, ranks)
        _in_order(targets, sure, groups, reference, ranks)
    _by_layer(targets, {k: v for k, v in targets.items() if v}, ranks, reference, "outputs")
    if unheld := {label: reference.outputs[label] for label in _unheld(reference.outputs, targets)}:
        _by_own_values(targets, _Lookup(unheld, len(ranks)), ranks)
    _share_names(targets, sure, ranks)
    return targets


class _Lookup:
    """Tensors by their values. Equal ones, such as tied weights, are one group."""

    def __init__(self, tensors: Mapping[str, list[Stored]], ranks: int) -> None:
        self._ranks = ranks
        self._groups: list[tuple[list[str], Stored]] = []
        self._index = Index(self._distinct(tensors))
        self._parts: dict[tuple[str, int, Shape], frozenset[int]] = {}

    def _distinct(self, tensors: Mapping[str, list[Stored]]) -> Iterator[Array]:
        seen: dict[object, list[str]] = {}
        for label, calls in tensors.items():
            for tensor in (tensor for tensor in calls if tensor.shape):
                group = seen.setdefault(signature(array := tensor.load()), [])
                group += [label] * (label not in group[-1:])
                if len(self._groups) < len(seen):
                    self._groups.append((group, tensor))
                    yield array

    def groups(self, pieces: Mapping[str, Stored]) -> dict[str, list[list[str]]]:
        """For each piece of one rank, those with values of it. A few landmarks prove nothing."""
        return {
            label: [
                self._groups[owner][0]
                for owner, share in owners.items()
                if share > _PLAIN or self._part(label, pieces[label], owner, self._ranks)
            ]
            for label, owners in self._owners(pieces).items()
        }

    def parts(
        self, pieces: Mapping[str, Stored]
    ) -> Iterator[tuple[str, list[str], frozenset[int]]]:
        """The same for outputs, each with a sample of the places that the piece has."""
        found = self._owners(pieces)
        rivals = Counter(owner for owners in found.values() for owner in owners)
        for label, owners in found.items():
            for owner, share in owners.items():
                alone = share > _WHOLE and rivals[owner] == 1
                if part := _SOME if alone else self._part(label, pieces[label], owner, 1):
                    yield label, self._groups[owner][0], part

    def _owners(self, pieces: Mapping[str, Stored]) -> dict[str, dict[int, float]]:
        """A piece is not of a tensor that it faintly resembles, and that has a piece of its own."""
        found = {label: self._index.owners(piece.load()) for label, piece in pieces.items()}
        served = {max(owners, key=owners.__getitem__) for owners in found.values() if owners}
        for label, owners in found.items():
            faint = max(owners.values(), default=0) / _FAINT
            found[label] = {o: s for o, s in owners.items() if s > faint or o not in served}
        return found

    def _part(self, label: str, piece: Stored, owner: int, ranks: int) -> frozenset[int]:
        """Empty unless it has half the rows of the piece or, on so many ranks, of the tensor."""
        key, tensor = (label, owner, piece.shape), self._groups[owner][1]
        if not self._parts.get(key):
            limit = 0.0 if is_exact(piece.dtype) else 2 * stored_precision(piece, tensor).unit
            array, held = piece.load(), np.zeros(tensor.shape, bool)
            for patch in locate(array, tensor.load(), max(limit, _LEAST_LIMIT)):
                rows = patch.size / lengths_of(patch.axes)[-1]
                most = min(array.size / patch.width, math.prod(tensor.shape[:-1]) / ranks)
                if patch.span or 2 * rows >= most:
                    indexable(held, patch.axes)[as_index(patch.axes)] = True
            sample = held.flat[probes(held.size, _SAMPLE)]
            self._parts[key] = frozenset(
                np.flatnonzero(sample).tolist() or (_SOME if held.any() else ())
            )
        return self._parts[key]


def _unheld(labels: Iterable[str], targets: Targets) -> list[str]:
    held = {label for labels in targets.values() for label in labels}
    return [label for label in labels if label not in held]


def _by_layer(
    targets: Targets, sure: Targets, ranks: Mapping[int, Side], reference: Side, kind: str
) -> None:
    """Name a tensor after the innermost layer around it whose weights are known."""
    layers, renumbered = _layers(sure, reference)
    known = getattr(reference, kind)
    for rank, side in ranks.items():
        for label in (label for label in getattr(side, kind) if (rank, label) not in sure):
            path = tuple(label.split("."))
            depth = next((n for n in range(len(path))[::-1] if (rank, path[:n]) in layers), 0)
            around = layers.get((rank, path[:depth]), {})
            names = [name for layer in around if (name := ".".join(layer + path[depth:])) in known]
            if not names and not depth and label in known:
                names = [label]
            # In a list that is numbered otherwise, a layer without weights has no known number.
            lost = (rank, path[:depth]) in renumbered and path[depth].isdecimal()
            targets[rank, label] = [] if lost else names


def _layers(sure: Targets, reference: Side) -> tuple[dict[Layer, dict[Path, None]], set[Layer]]:
    """The reference's names for each layer of a rank, and the lists that are numbered otherwise."""
    layers: dict[Layer, dict[Path, None]] = {}
    renumbered = set()
    as_named = {label for (_, label), found in sure.items() if found == [label]}
    for (rank, label), found in sure.items():
        # A second copy of a weight, such as a tied head, says nothing about its layer.
        for target in (t for t in found if t not in as_named or label in reference.weights):
            ours, theirs = tuple(label.split(".")), tuple(target.split("."))
            while ours and theirs and ours[-1] == theirs[-1]:
                ours, theirs = ours[:-1], theirs[:-1]
                layers.setdefault((rank, ours), {})[theirs] = None
            if ours and ours[-1].isdecimal():
                renumbered.add((rank, ours[:-1]))
                layers.setdefault((rank, ours[:-1]), {})
    return layers, renumbered


def _by_gradient(
    targets: Targets, sure: Targets, reference: Side, ranks: Mapping[int, Side]
) -> Targets:
    """A weight that is constant, or equal to another, still has a gradient of its own."""
    unheld = [
        label for label in _unheld(reference.weights, targets) if label in reference.gradients
    ]
    lookup, found = (
        _Lookup({label: [reference.gradients[label]] for label in unheld}, len(ranks)),
        {},
    )
    for rank, side in ranks.items() if unheld else ():
        # A flat buffer may have constants beside the weights that are known.
        own = {
            n: g for n, g in side.gradients.items() if (rank, n) not in sure or len(g.shape) == 1
        }
        for label, groups in lookup.groups(own).items():
            if groups and all(len(group) == 1 for group in groups):
                found[rank, label] = sure.get((rank, label), []) + [target for (target,) in groups]
    return found


def _in_order(
    targets: Targets,
    sure: Targets,
    groups: Mapping[Key, list[list[str]]],
    reference: Side,
    ranks: Mapping[int, Side],
) -> None:
    """Pair what is left with the first equal weight that is free, in the nearest known layer."""
    constants: dict[object, list[str]] = {}
    for label in _unheld(reference.weights, targets):
        constants.setdefault(_constant(reference.weights[label]), []).append(label)
    for rank, side in ranks.items():
        taken = {label for own in side.weights for label in targets.get((rank, own), ())}
        scopes = _scopes({own: sure[rank, own] for own in side.weights if (rank, own) in sure})
        queues: dict[tuple[int, str], Iterator[str]] = {}
        for own, tensor in side.weights.items():
            if targets.get((rank, own)):
                continue
            value = None if groups[rank, own] else _constant(tensor)
            for equals in groups[rank, own] or ([constants.get(value, [])] if value else []):
                for scope in _around(own, scopes):
                    key = id(equals), scope
                    queue = queues.setdefault(key, _starting_with(scope, equals))
                    if free := next((each for each in queue if each not in taken), None):
                        taken.add(free)
                        targets.setdefault((rank, own), []).append(free)
                        break


def _starting_with(scope: str, labels: list[str]) -> Iterator[str]:
    return (label for label in labels if label.startswith(scope))


def _constant(tensor: Stored) -> tuple[float] | None:
    """The one value that a tensor has throughout, to a few digits."""
    values = as_numbers(tensor.load().reshape(-1)[:4096])
    if not values.size or (values != values[0]).any():
        return None
    return (float(f"{values[0]:.2g}"),)


def _scopes(sure: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """For each layer of a rank, the reference's innermost layer that has all of its weights."""
    scopes: dict[str, list[str]] = {}
    for layer, labels in sure.items():
        paths = [label.split(".")[:-1] for label in labels]
        while layer:
            layer = layer.rpartition(".")[0]
            levels = zip(scopes.get(layer, paths[0]), *paths, strict=False)
            scopes[layer] = [names[0] for names in takewhile(lambda n: len(set(n)) == 1, levels)]
    return scopes


def _around(label: str, scopes: Mapping[str, list[str]]) -> Iterator[str]:
    """The scope of the nearest layer that has one, and then ever wider ones, as prefixes."""
    while label and label not in scopes:
        label = label.rpartition(".")[0]
    path = scopes.get(label, [])
    return ("".join(f"{name}." for name in path[:depth]) for depth in range(len(path), -1, -1))


def _by_own_values(targets: Targets, lookup: _Lookup, ranks: Mapping[int, Side]) -> None:
    """Of several outputs that have the same part of a tensor, one is enough."""
    for rank, side in ranks.items():
        covered: dict[int, set[int]] = {}
        equals: dict[tuple[int, frozenset[int]], tuple[list[str], list[str]]] = {}
        for own, group, part in lookup.parts({n: calls[0] for n, calls in side.outputs.items()}):
            seen = covered.setdefault(id(group), set())
            if (id(group), part) in equals or 2 * len(part - seen) > len(part):
                equals.setdefault((id(group), part), (group, []))[1].append(own)
                seen |= part
        named = {own for own in side.outputs if targets.get((rank, own))}
        for group, owns in equals.values():
            owns = [own for own in owns if own not in named] or owns
            for number, label in enumerate(group):
                found = targets.setdefault((rank, owns[min(number, len(owns) - 1)]), [])
                found += [label] * (label not in found[-1:])


def _share_names(targets: Targets, sure: Targets, ranks: Mapping[int, Side]) -> None:
    """A piece that is wrong finds nothing. It stands for what its name does on the rank's peers."""
    stages = {
        rank: next((sure[rank, own] for own in side.weights if (rank, own) in sure), None)
        for rank, side in ranks.items()
    }
    named: dict[str, dict[int, list[str]]] = {}
    for (rank, own), found in targets.items():
        if found:
            named.setdefault(own, {})[rank] = found
    for rank, side in ranks.items():
        for own in (*side.weights, *side.outputs):
            others = named.get(own, {})
            peers = [r for r in others if own in side.weights or stages[r] == stages[rank]]
            if peers and not targets.get((rank, own)):
                targets[rank, own] = others[peers[0]]
