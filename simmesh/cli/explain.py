"""`simmesh explain`: draw a layout, a reshard or an op's placement rules, from shapes alone."""

import json
import math
import re
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from simmesh.layout import Layout, Shape, Shard, as_mesh, format_placements
from simmesh.show import explanation, layout_figures, svg
from simmesh.show.moves import backward_moves, moves
from simmesh.show.op_rules import rule_table
from simmesh.show.spelling import spellings
from simmesh.tensor.tensor import as_dtype

_FORMS = (
    "write `explain --shape 8,6 --mesh dp=2,tp=3 S0,S1` for a layout, add a second such as R,S0 "
    "for a reshard, or write `explain --op matmul`"
)
_MOST_AXES = 32
_MOST_WORK = 2**22  # ranks times sections squared, where sections multiplies the split factors


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("layouts", nargs="*", metavar="PLACEMENTS", help="such as S0,R; give two for a reshard")
    add("--shape", action="append", default=[], help="such as 8,6; with --op, one for each operand")
    add("--mesh", metavar="M", help="such as dp=2,tp=3")
    add("--dtype", metavar="D", help="to count bytes in (default: float32)")
    add("--op", metavar="NAME", help="print the placement rules of an op, such as matmul")
    add("--axis", type=int, metavar="N", help="with --op: the axis that it works along")
    add("--svg", type=Path, metavar="FILE", help="also save the picture")
    add("--json", action="store_true", help="print one JSON object and nothing else")


def run(args: Namespace) -> int:
    if args.op is not None:
        _explain_op(args)
        return 0
    layouts, dtype = _layouts(args), _dtype(args.dtype or "float32")
    if len(layouts) == 1:
        _explain_layout(layouts[0], dtype, args)
    else:
        _explain_reshard(layouts[0], layouts[1], dtype, args)
    return 0


def _explain_op(args: Namespace) -> None:
    if args.layouts or args.mesh or args.dtype:
        raise ValueError(f"--op takes no placements, --mesh or --dtype: {_FORMS}")
    table = rule_table(args.op, list(map(_shape, args.shape)), args.axis)
    if args.svg:
        _save(args.svg, layout_figures.rules_figure(table), f"the rules of {table.op}")
    if args.json:
        _print_json(asdict(table))
    else:
        explanation.print_rules(table, Console())


def _explain_layout(layout: Layout, dtype: np.dtype, args: Namespace) -> None:
    if args.svg:
        _save(args.svg, layout_figures.layout_figure(layout, dtype), str(layout))
    if args.json:
        _print_json(_tensor_json(layout, dtype) | _layout_json(layout, dtype))
    else:
        explanation.print_layout(layout, dtype, Console())


def _explain_reshard(source: Layout, target: Layout, dtype: np.dtype, args: Namespace) -> None:
    if args.svg:
        description = f"{source}, resharded to {format_placements(target.placements)}"
        _save(args.svg, layout_figures.reshard_figure(source, target, dtype), description)
    if not args.json:
        return explanation.print_reshard(source, target, dtype, Console())
    forward, backward = (route(source, target, dtype.itemsize) for route in (moves, backward_moves))
    reshard = {
        "source": _layout_json(source, dtype),
        "target": _layout_json(target, dtype),
        "steps": [move.to_json() for move in forward],
        "bytes": sum(move.bytes for move in forward),
        "backward": [move.to_json() for move in backward],
    }
    _print_json(_tensor_json(source, dtype) | reshard)


def _layouts(args: Namespace) -> list[Layout]:
    if len(args.shape) != 1 or args.mesh is None or len(args.layouts) not in (1, 2):
        raise ValueError(f"give one --shape, a --mesh and one or two placements: {_FORMS}")
    if args.axis is not None:
        raise ValueError(f"--axis goes with --op: {_FORMS}")
    shape, mesh = _shape(args.shape[0]), as_mesh(args.mesh)
    layouts = [Layout(mesh, placements, shape) for placements in args.layouts]
    for layout in layouts:
        sections = math.prod(p.split_factor for p in layout.placements if isinstance(p, Shard))
        if sections > (most := math.isqrt(_MOST_WORK // mesh.size)):
            raise ValueError(
                f"{layout} has {sections:,} sections, and on this mesh explain draws up to "
                f"{most:,}: make the sections an axis of their own"
            )
    return layouts


def _shape(text: str) -> Shape:
    bare = text.strip().strip("()[]").strip().removesuffix(",")
    lengths = [length.strip() for length in re.split("[,x]", bare)] if bare else []
    if len(lengths) > _MOST_AXES or not all(re.fullmatch("[0-9]{1,18}", n) for n in lengths):
        raise ValueError(
            f"cannot read the shape {text!r}: write each axis's length, such as 8,6 or 8x6, or "
            f"'()' for a scalar (at most {_MOST_AXES} axes, each shorter than 10^18)"
        )
    return tuple(map(int, lengths))


def _dtype(name: str) -> np.dtype:
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    try:
        dtype = as_dtype(short.get(name, name))
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind in "OSUMm" or dtype.names or dtype.shape or not dtype.itemsize:
        raise ValueError(
            f"cannot read the dtype {name!r}: write float32, bfloat16, int64 or the like"
        )
    return dtype


def _tensor_json(layout: Layout, dtype: np.dtype) -> dict[str, Any]:
    return {"shape": layout.shape, "dtype": str(dtype), "mesh": str(layout.mesh)}


def _layout_json(layout: Layout, dtype: np.dtype) -> dict[str, Any]:
    ranks = [
        {
            "rank": rank,
            "shape": layout.local_shape(rank),
            "runs": [[(run.start, run.stop) for run in runs] for runs in layout.runs(rank)],
            "bytes": math.prod(layout.local_shape(rank)) * dtype.itemsize,
        }
        for rank in layout.mesh.ranks
    ]
    spelled = {stack.lower(): found._asdict() for stack, found in spellings(layout).items()}
    return {"placements": format_placements(layout.placements), "ranks": ranks, "spelling": spelled}


def _print_json(content: dict[str, Any]) -> None:
    print(json.dumps({"format": 1, "ok": True, **content}))


def _save(path: Path, figure: svg.Figure, description: str) -> None:
    from simmesh.formats.output import write_output

    write_output(path, svg.document(figure, description))
