"""Line up two runs: which tensors of the ranks go with which of the reference, in what order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice

import numpy as np

from simmesh.compare.roles import WEIGHTS, Holder
from simmesh.dumps.names import Parsed, likely_order, parse, renamed, roles_of, unwrapped
from simmesh.formats import DumpError, RankFiles, Stored, TensorFile
from simmesh.formats.layout_file import LayoutFile
from simmesh.formats.stored import Role

Tensors = dict[str, Stored]


@dataclass(frozen=True)
class Pairing:
    """A reference run and a parallel one, both under the reference's names.

    held: by a name's stem, so that it has the pieces of all of a layer's calls.
    renames: the reference's labels that were found by value, each with one of the ranks' for it.
    """

    layout: LayoutFile
    references: Tensors  # in execution order, if `ordered`
    parsed: dict[str, Parsed]
    calls: dict[str, list[str]]  # the reference's names of each stem
    roles: dict[str, Role]
    held: dict[str, dict[Holder, Stored]]
    shared: set[str]  # stems with a piece that stands for others too
    skipped: dict[str, str]  # what a rank's file has and was not read -> why
    ordered: bool
    routes: dict[str, str]
    ignored: tuple[str, ...]
    only_on_ranks: tuple[str, ...]
    renames: dict[str, str]
    checkpoint: bool  # the parallel run is a distributed checkpoint, held whole under rank 0

    def pieces(self, name: str) -> dict[Holder, Stored]:
        return self.held.get(self.parsed[name].stem, {})

    def subject(self, name: str) -> str | None:
        """The tensor whose gradient, update or state this is, and whose layout it has."""
        names = [self.parsed[name].of, name.partition(".")[2], name.rpartition(".")[0]]
        shape = self.references[name].shape
        for number, other in enumerate(names):
            alike = other in self.references and self.references[other].shape == shape
            if other and alike and (not number or self.roles[other] == "parameter"):
                return other
        return None


def pair(reference: TensorFile, ranks: RankFiles, layout: LayoutFile) -> Pairing:
    """Unusable input is refused here, before any tensor is compared."""
    parsed = {name: parse(name, tensor) for name, tensor in reference.tensors.items()}
    names = _Names(parsed, layout)
    own = {rank: names.of_file(rank, file) for rank, file in ranks.files.items()}
    everything = dict.fromkeys([*parsed, *(name for tensors in own.values() for name in tensors)])
    layout.require_matches(everything)
    ignored = [n for n in everything if any(n == p or fnmatchcase(n, p) for p in layout.ignore)]
    skip = set(ignored)
    order, ordered = _execution_order(reference, ranks.files, own)
    references = {name: reference.tensors[name] for name in order if name not in skip}
    own = {rank: {n: t for n, t in held.items() if n not in skip} for rank, held in own.items()}
    roles = roles_of(reference.tensors)
    matcher = _Matcher(references, parsed, own, names)
    if matcher.has_loose_ends():
        matcher.identify(roles)
    held, shared, unused = matcher.pieces()
    by_name = any(name in references for tensors in own.values() for name in tensors)
    if len(held) < (1 if by_name else 2):  # a single pair of equal values may be chance
        raise DumpError(
            f"{reference.path} and the ranks have no tensor in common, by name or by value. The "
            f"reference has {_some(references)}; the ranks have "
            f"{_some({name: 0 for tensors in own.values() for name in tensors})}. "
            "Start both runs from the same weights, or map a prefix with --rename OLD=NEW."
        )
    routes = dict(reference.routes)
    for rank, file in ranks.files.items():
        routes |= {names(rank, a)[0]: names(rank, b)[0] for a, b in file.routes.items()}
    calls: dict[str, list[str]] = {}
    for name in references:
        calls.setdefault(parsed[name].stem, []).append(name)
    return Pairing(
        layout,
        references,
        parsed,
        calls,
        roles,
        held,
        shared,
        {
            name: why
            for rank, file in ranks.files.items()
            for theirs, why in file.skipped.items()
            for name in names(rank, theirs)
        },
        ordered,
        routes | layout.routes,
        tuple(ignored),
        tuple(unused),
        matcher.renames(),
        ranks.whole,
    )


def _some(tensors: Mapping[str, object]) -> str:
    return ", ".join(map(repr, islice(tensors, 3))) + ", ..." * (len(tensors) > 3) or "none"


class _Names:
    """The reference's spelling of each name on the ranks, after renames and without wrappers."""

    def __init__(self, reference: Mapping[str, Parsed], layout: LayoutFile) -> None:
        self._known, self._layout = reference, layout
        self._bare = {unwrapped(name): name for name in reference}
        self._labels = {unwrapped(each.label): each.label for each in reference.values()}
        self._labels |= {each.label: each.label for each in reference.values()}
        self._parsed: dict[tuple[str, str | None], Parsed] = {}
        self._subjects: dict[tuple[int, str], str] = {}

    def __call__(self, rank: int, theirs: str) -> list[str]:
        if theirs in self._known and not self._layout.rename and not self._layout.rename_on:
            return [theirs]
        return [
            name if name in self._known else self._bare.get(unwrapped(name), unwrapped(name))
            for renumbered in renamed(theirs, self._layout.rename_on.get(rank, {}), once=True)
            for name in renamed(renumbered, self._layout.rename)
        ]

    def of_file(self, rank: int, file: TensorFile) -> Tensors:
        tensors: Tensors = {}
        for theirs, tensor in file.tensors.items():
            for number, name in enumerate(self(rank, theirs)):
                if name in tensors and not _is_same(tensors[name], tensor):
                    raise DumpError(f"{file.path}: two tensors stand for {name!r}: drop one")
                tensors[name] = tensor  # a wrapper's output comes after that of the layer in it
                if tensor.origin and tensor.origin.of:
                    subjects = self(rank, tensor.origin.of)
                    self._subjects[rank, name] = subjects[min(number, len(subjects) - 1)]
        return tensors

    def parse(self, rank: int, name: str, tensor: Stored) -> Parsed:
        key = name, self._subjects.get((rank, name))
        if key not in self._parsed:
            found = parse(name, tensor, key[1])
            self._parsed[key] = found._replace(label=self._labels.get(found.label, found.label))
        return self._parsed[key]


def _is_same(one: Stored, other: Stored) -> bool:
    """But for a cast, which a wrapper may add."""
    if one.shape != other.shape:
        return False
    ours, theirs = (tensor.load().astype(np.complex128) for tensor in (one, other))
    return np.allclose(ours, theirs, rtol=2**-7, atol=0, equal_nan=True)


class _Matcher:
    """Tensors go together by label. `targets` has the ranks' labels that stand for others."""

    def __init__(
        self,
        references: Tensors,
        parsed: Mapping[str, Parsed],
        own: Mapping[int, Tensors],
        names: _Names,
    ) -> None:
        self._references, self._parsed, self._own = references, parsed, own
        self._stems = {(parsed[n].kind, parsed[n].label): parsed[n].stem for n in references}
        self._known = {parsed[name].stem for name in references}
        self._theirs = {
            rank: {name: names.parse(rank, name, tensor) for name, tensor in tensors.items()}
            for rank, tensors in own.items()
        }
        self._targets: dict[tuple[int, str], list[str]] = {}

    def _stems_of(self, rank: int, theirs: Parsed) -> list[str]:
        labels = self._targets.get((rank, theirs.label), [theirs.label])
        if labels == [theirs.label] and theirs.stem in self._known:
            return [theirs.stem]
        return [stem for label in labels if (stem := self._stems.get((theirs.kind, label)))]

    def has_loose_ends(self) -> bool:
        """Whether the reference has a tensor that no rank names, or a rank a weight of its own."""
        unheld = set(self._known)
        for rank, tensors in self._theirs.items():
            for name, theirs in tensors.items():
                stems, origin = self._stems_of(rank, theirs), self._own[rank][name].origin
                if not stems and origin and origin.role == "parameter":
                    return True
                unheld.difference_update(stems)
        return bool(unheld)

    def identify(self, roles: Mapping[str, Role]) -> None:
        from simmesh.dumps.identify import Side, identify

        own_roles = {rank: roles_of(tensors) for rank, tensors in self._own.items()}
        has_weights = all(
            any(role in WEIGHTS for each in side for role in each.values())
            for side in ([roles], own_roles.values())
        )
        weights = {self._parsed[name].label for name, role in roles.items() if role in WEIGHTS}

        def side(tensors: Tensors, parsed: Mapping[str, Parsed], roles: Mapping[str, Role]) -> Side:
            found = Side({}, {}, {})
            for name, tensor in tensors.items():
                label, (step, follower) = parsed[name].label, parsed[name].kind
                is_weight = roles[name] in WEIGHTS or label in weights
                if follower == "gradient":
                    found.gradients.setdefault(label, tensor)
                elif not follower and (is_weight or not (has_weights or tensor.origin)):
                    found.weights.setdefault(label, tensor)
                elif not follower and (not step or label not in found.outputs):
                    found.outputs.setdefault(label, []).append(tensor)
            return found

        ranks = {r: side(own, self._theirs[r], own_roles[r]) for r, own in self._own.items()}
        self._targets = identify(side(self._references, self._parsed, roles), ranks)

    def pieces(self) -> tuple[dict[str, dict[Holder, Stored]], set[str], dict[str, None]]:
        """The pieces of each stem, the stems that share one, and the names that are of none."""
        shared: set[str] = set()
        held: dict[str, dict[Holder, Stored]] = {}
        unused: dict[str, None] = {}
        for rank, tensors in self._theirs.items():
            for name, theirs in tensors.items():
                holder, stems = (
                    Holder(rank, theirs.label, theirs.call),
                    self._stems_of(rank, theirs),
                )
                for stem in stems:
                    held.setdefault(stem, {})[holder] = self._own[rank][name]
                if not stems:
                    unused[name] = None
                shared.update(stems if len(stems) > 1 else ())
        return held, shared, unused

    def renames(self) -> dict[str, str]:
        def found() -> Iterator[tuple[str, str]]:
            for (rank, own), labels in self._targets.items():
                yield from ((label, f"{own} on rank {rank}") for label in labels if label != own)

        return dict(reversed(list(found())))


def _execution_order(
    reference: TensorFile, files: Mapping[int, TensorFile], own: Mapping[int, Tensors]
) -> tuple[list[str], bool]:
    if reference.ordered:
        return list(reference.tensors), True
    for rank, tensors in own.items():
        if files[rank].ordered and tensors.keys() >= reference.tensors.keys():
            return [name for name in tensors if name in reference.tensors], True
    return sorted(reference.tensors, key=likely_order), False
