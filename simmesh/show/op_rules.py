"""An op's placement rules as a table, derived from its declaration on example shapes."""

import importlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from simmesh.layout import Layout, ProcessMesh, Shape, format_placements
from simmesh.tensor import rules
from simmesh.tensor.dispatch import OPS, Op
from simmesh.tensor.signature import Factors

# Functions that are no primitive, and the primitive that decides their placements.
_BUILT_ON = {
    "argmax": "top_indices",
    "clip": "clip_below",
    "embedding": "take",
    "expand_dims": "reshape",
    "linear": "matmul",
    "mean": "sum",
    "sort": "argsort",
    "split": "slice",
    "squeeze": "reshape",
    "stack": "concatenate",
    "swapaxes": "transpose",
    "topk": "top_indices",
}
# Operands to show an op on, where they are not all matrices of one shape.
_SHAPES: dict[str, tuple[Shape, ...]] = {
    "matmul": ((8, 6), (6, 4)),
    "batched_matmul": ((2, 8, 6), (2, 6, 4)),
    "concatenate": ((8, 6), (8, 6)),
    "einsum": ((8, 6), (6, 4)),
    "reshape": ((8, 6), (8, 2, 3)),
    "take": ((8, 6), (4,)),
    "take_along_axis": ((8, 6), (8, 2)),
    "scores_of": ((8, 6), (8, 2)),
    "random_routing": ((8, 2), (8, 2), (8,)),
    "winners": ((8, 6), (1, 6)),
}
_PAIR = ProcessMesh([0, 1])


@dataclass(frozen=True)
class Rule:
    """One row. `gradients` is the same row read backwards: the result's, then the operands'."""

    operands: str
    result: str
    why: str
    gradients: str | None


@dataclass(frozen=True)
class RuleTable:
    op: str
    signature: str
    call: str
    rules: list[Rule]
    notes: list[str]

    def cells(self) -> list[list[str]]:
        """The header, and then the rows."""
        rows = [[f"{r.operands} -> {r.result}", r.gradients or "", r.why] for r in self.rules]
        table = [["forward", "gradients", "why"], *rows]
        return table if self.rules[0].gradients else [row[::2] for row in table]


def rule_table(name: str, shapes: Sequence[Shape] = (), axis: int | None = None) -> RuleTable:
    op = _find(name)
    example = _example_shapes(op)
    if shapes and len(shapes) != len(example) and op.name != "concatenate":
        usual = " ".join(f"--shape {','.join(map(str, shape))}" for shape in example)
        raise ValueError(f"{op.name} takes {len(example)} shape(s), such as {usual}")
    operands, settings = _call(op, tuple(shapes) or example, axis)
    given = " and ".join(map(str, operands))
    try:
        factors = op.factors(operands, **settings)
    except (ValueError, IndexError) as error:
        raise ValueError(f"cannot take the {op.name} of {given}: {error}") from None
    rows = rules.all_rows(factors, op.linear_groups(len(operands)), op.reduce_type)
    found = [
        Rule(format_placements(row.operands), repr(row.result), _why(row, factors), gradients)
        for row in rows
        for gradients in [_gradients(op, row, factors)]
    ]
    along = "".join(f", {key}={settings[key]}" for key in ("axis", "axes") if key in settings)
    notes = [f"{name} is built on {op.name}."] if name != op.name else []
    if op.name == "reshape":
        notes.append("A split stays only where each rank's piece is also a piece of the result.")
    notes.append("Operands that fit no row are first resharded to the cheapest one.")
    call = f"{given} -> {factors.shape}{along}"
    return RuleTable(op.name, factors.signature.text, call, found, notes)


def _find(name: str) -> Op:
    for package in ("simmesh.moe", "simmesh.tensor.numpy_api"):  # they declare ops of their own
        importlib.import_module(package)
    if op := OPS.get(name) or OPS.get(_BUILT_ON.get(name, "")):
        return op
    raise ValueError(
        f"there is no op {name!r}: give one of {', '.join(sorted({*OPS, *_BUILT_ON}))}"
    )


def _example_shapes(op: Op) -> tuple[Shape, ...]:
    terms = op.signature.partition("->")[0].split(",") if isinstance(op.signature, str) else ["..."]
    return _SHAPES.get(op.name) or tuple(
        (8, 6) if term == "..." else (8,) * len(term.replace("...", ".")) for term in terms
    )


def _call(
    op: Op, shapes: tuple[Shape, ...], axis: int | None
) -> tuple[tuple[Shape, ...], dict[str, Any]]:
    """Operands and settings for the op's signature, which names the settings that it needs."""
    wanted = [] if isinstance(op.signature, str) else inspect.signature(op.signature).parameters
    first, along = shapes[0], "axis" in wanted or "keepdims" in wanted
    if axis is not None and not along:
        raise ValueError(f"{op.name} works along no axis: leave out --axis")
    if op.name == "reshape":
        if Layout(_PAIR, "R", first).size != Layout(_PAIR, "R", shapes[1]).size:
            raise ValueError(f"cannot reshape {first} to {shapes[1]}: give shapes of one size")
        return shapes[:1], {"shape": shapes[1]}
    if op.name == "transpose":
        return shapes, {"axes": tuple(reversed(range(len(first))))}
    axis = (0 if op.name == "take" else -1) if axis is None else axis
    if along and not -len(first) <= axis < len(first):
        raise ValueError(f"--axis {axis} is out of range for the shape {first}")
    axis %= max(len(first), 1)
    if op.name == "take":
        shapes = (*shapes, (first[axis],))  # the indices that each rank holds
    known = {"axis": axis, "axes": (axis,), "keepdims": False, "k": 1, "picked": range(1)}
    known |= {"start": 0, "stop": 1, "of": 2, "subscripts": "mk,kn->mn"}
    return shapes, {key: value for key, value in known.items() if key in wanted}


def _why(row: rules.Row, factors: Factors) -> str:
    if row.factor is None:
        terms = [str(n) for n, placement in enumerate(row.operands) if placement.is_partial()]
        if len(terms) > 1:
            return f"linear in operands {' and '.join(terms)} together"
        return f"linear in operand {terms[0]}" if terms else "every rank does all the work"
    if row.factor not in factors.result:
        return f"{row.factor} is split and reduced: each rank has a term"
    unnamed = row.factor.startswith("#")  # an axis of the signature's `...`
    factor = f"axis {factors.result.index(row.factor)}" if unnamed else row.factor
    return f"{factor} is split, and stays split"


def _gradients(op: Op, row: rules.Row, factors: Factors) -> str | None:
    wanted = [op.gradient(n) is not None for n in range(len(row.operands))]
    if not any(wanted):
        return None
    operands = [Layout(_PAIR, p, s) for p, s in zip(row.operands, factors.shapes, strict=True)]
    result = Layout(_PAIR, row.result, factors.shape)
    cotangent, layouts = rules.gradient_layouts(operands, result, result.reduced())
    each = [repr(x.placements[0]) if has else "-" for x, has in zip(layouts, wanted, strict=True)]
    return f"{','.join(each)} <- {cotangent.placements[0]}"
