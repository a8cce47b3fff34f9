"""`simmesh explain`, held to what the simulator really does with real arrays."""

import contextlib
import io
import json
import re
import time
from itertools import chain, product

import numpy as np
import pytest
from hypothesis import given
from rich.console import Console

import simmesh as sm
from simmesh.cli.main import main
from simmesh.layout import Layout, format_placements
from simmesh.show import explanation, tiles
from simmesh.show.op_rules import rule_table
from simmesh.show.spelling import spellings
from simmesh.tensor.dispatch import OPS
from tests.show.layouts import layouts, reshards

pytestmark = pytest.mark.one_process


def explain(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["explain", *arguments])
    return status, out.getvalue(), err.getvalue()


def as_json(*given):
    shape, mesh = str(given[0].shape), str(given[0].mesh)
    placements = [format_placements(layout.placements) for layout in given]
    status, out, err = explain("--shape", shape, "--mesh", mesh, *placements, "--json")
    assert status == 0, err
    return json.loads(out)


def numbered(layout, **options):
    whole = np.arange(layout.size, dtype=np.float32).reshape(layout.shape)
    return whole, sm.shard_tensor(whole, layout.mesh, layout.placements, **options)


@given(layouts())
def test_a_tile_names_the_ranks_that_really_hold_it(layout):
    whole, tensor = numbered(layout.reduced())
    blocks = tensor.locals()
    for panel in filter(None, tiles.panels(layout, 8)) if layout.size else []:
        leading = [int(start) for start in re.findall(r"(\d+):", panel.title)]
        cells = zip(product(panel.rows, panel.columns), chain(*panel.tiles), strict=True)
        for (row, column), tile in cells:
            if tile:
                last = np.atleast_2d(whole[tuple(leading)])
                value = last[row.indices[-1], column.indices[-1]]
                holding = {rank for rank, block in blocks.items() if value in block}
                named = {int(rank) for rank in re.findall(r"r(\d+)", tile.holders)}
                assert named == holding or (
                    re.search(r"\.\.\.|more", tile.holders) and named < holding
                )


@given(layouts(partials=()))
def test_json_gives_each_ranks_block(layout):
    (whole, tensor), answer = numbered(layout), as_json(layout)
    assert (answer["format"], answer["ok"], len(answer["ranks"])) == (1, True, layout.mesh.size)
    for entry in answer["ranks"]:
        indices = [
            np.array([i for run in runs for i in range(*run)], int) for runs in entry["runs"]
        ]
        block = tensor.locals()[entry["rank"]]
        np.testing.assert_array_equal(whole[np.ix_(*indices)], block)
        assert (tuple(entry["shape"]), entry["bytes"]) == (block.shape, block.nbytes)


@given(reshards())
def test_the_steps_are_those_of_a_real_reshard_and_its_backward(pair):
    def told(steps):
        return [(s["kind"], s["mesh_dim"], s["bytes"]) for s in steps if s["groups"]]

    def traced(log):
        return [(c.kind, c.mesh_dim, c.bytes) for c in log.collectives]

    (source, target), answer = pair, as_json(*pair)
    _, tensor = numbered(source, requires_grad=True)
    with sm.trace() as forward:
        result = sm.reshard(tensor, target.mesh, target.placements)
    assert told(answer["steps"]) == traced(forward)
    assert answer["bytes"] == forward.bytes
    _, gradient = numbered(target.reduced())
    with sm.trace() as backward:
        result.backward(gradient)
    assert told(answer["backward"]) == traced(backward)


@pytest.mark.parametrize(
    ("change", "kind", "backward", "of_partial"),
    [
        ("S0 R", "all_gather", "slice", "reduce_scatter"),
        ("P R", "all_reduce", "nothing", "all_reduce"),
        ("P S0", "reduce_scatter", "all_gather", None),
        ("S0 S1", "all_to_all", "all_to_all", None),
        ("R S0", "slice", "all_gather", None),
        ("R P", "make_partial", "nothing", None),
    ],
)
def test_each_step_has_its_textbook_backward(change, kind, backward, of_partial):
    (step,) = json.loads(explain("--shape=4,4", "--mesh=x=2", *change.split(), "--json")[1])[
        "steps"
    ]
    assert [step[key] for key in ("kind", "backward", "backward_of_partial")] == [
        kind,
        backward,
        of_partial,
    ]


@given(reshards())
def test_any_layout_prints_in_plain_ascii_where_that_is_all_there_is(pair):
    file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    explanation.print_layout(pair[0], np.dtype("int8"), Console(file=file, width=80))
    explanation.print_reshard(*pair, np.dtype("int8"), Console(file=file, width=80))
    file.seek(0)
    frames = [line for line in file.read().splitlines() if "+--" in line]
    assert frames and max(map(len, frames)) <= 80


def test_colour_adds_nothing_that_the_text_lacks():
    layout, printed = Layout(sm.ProcessMesh.parse("dp=4,tp=2"), "S0,P", (5, 6)), []
    for system in ("truecolor", None):
        console = Console(file=io.StringIO(), color_system=system, no_color=False, width=80)
        explanation.print_layout(layout, np.dtype("float32"), console)
        printed.append(console.file.getvalue())
    assert printed[0] != printed[1] == re.sub("\x1b.*?m", "", printed[0])
    assert "r4+r5" in printed[1] and "Empty: r6, r7." in printed[1]


def test_a_huge_tensor_on_1024_ranks_is_summarised_at_once(tmp_path):
    start, picture = time.process_time(), tmp_path / "huge.svg"
    huge = ("--shape", "1000,10000,10000", "--mesh", "dp=16,pp=8,tp=8", "--svg", str(picture))
    status, out, _ = explain(*huge, "S0,P,S2", "S1,S1,R")
    assert status == 0 and len(out.splitlines()) < 150 and picture.stat().st_size < 500_000
    assert "reduce_scatter over pp" in out and time.process_time() - start < 3


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--shape 8,6 --mesh dp:2 S0", "dp=2,mp=4"),
        ("--shape 8;6 --mesh dp=2 S0", "such as 8,6"),
        ("--shape 8,-6 --mesh dp=2 S0", "such as 8,6"),
        (f"--shape {10**30} --mesh dp=2 S0", "shorter than 10^18"),
        ("--shape 8,6 --mesh dp=2 X0", "S0/2"),
        ("--shape 8,6 --mesh dp=2 S2", "use S0 to S1"),
        ("--shape 8,6 --mesh dp=2,tp=2 S0", "one for each mesh dim"),
        ("--shape 8,6 --mesh dp=2 S0 R R", "one or two placements"),
        ("--shape 8,6 --mesh dp=2 S0/99999999", "an axis of their own"),
        ("--shape 8,6 --mesh dp=2 S0 --dtype flot", "float32, bfloat16"),
        ("--shape 8,6 --mesh dp=2 S0 --dtype U4", "float32, bfloat16"),
        ("--shape 8,6 --mesh dp=2 S0 --svg .", "add a file name"),
        (f"--shape 8,6 --mesh dp=2 S0 --svg {__file__}/a.svg", "choose another path"),
        ("matmul", "--op matmul"),
        ("--op matmull", "batched_matmul, cbrt"),
        ("--op matmul --shape 2,3", "--shape 8,6 --shape 6,4"),
        ("--op matmul --shape 2,3 --shape 4,5", "both 3 and 4 long"),
        ("--op softmax --axis 2", "out of range"),
        ("--op add --axis 0", "leave out --axis"),
        ("--op reshape --shape 2,3 --shape 7", "of one size"),
    ],
)
def test_bad_input_gets_one_message_with_the_valid_forms(arguments, advice):
    status, out, err = explain(*arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and advice in err


def test_every_op_has_a_table():
    rule_table("add")  # which loads the ops of the MoE layer too
    for name in [*OPS, "mean", "topk"]:
        status, out, err = explain("--op", name, "--json")
        assert status == 0 and json.loads(out)["rules"][0]["result"] == "R", err


@pytest.mark.parametrize("rule", rule_table("matmul").rules, ids=lambda rule: rule.operands)
def test_a_printed_rule_is_what_the_op_does(rule):
    x, w = (
        sm.shard_tensor(np.ones(shape), "x=2", placement)
        for shape, placement in zip([(8, 6), (6, 4)], rule.operands.split(","), strict=True)
    )
    with sm.trace() as log:
        assert str((x @ w).placements) == rule.result
    assert not log.collectives


@pytest.mark.parametrize(
    ("shape", "placements", "stack", "code"),
    [
        ((8,), "S0@1,S0@0", "PyTorch", "[_StridedShard(0, split_factor=2), Shard(0)]"),
        ((8,), "S0/2,S0", "JAX", 'PartitionSpec(("tp", "dp"))'),
        ((8, 4), "P,S1", "JAX", 'PartitionSpec(None, "tp", unreduced={"dp"})'),
        ((8,), "Pmax,R", "Paddle", "[dist.Partial(dist.ReduceType.kRedMax), dist.Replicate()]"),
        ((8,), "P,Pavg", "PyTorch", '[Partial(), Partial("avg")]'),
        ((8,), "P,Pmax", "PyTorch", None),
        ((5,), "S0,R", "JAX", None),
        ((8,), "S0/2,R", "JAX", None),
        ((5,), "S0/2,R", "Paddle", None),
    ],
)
def test_spellings(shape, placements, stack, code):
    """tests/stacks/test_spelling.py holds these to the stacks themselves."""
    spelled = spellings(Layout(sm.ProcessMesh.parse("dp=2,tp=2"), placements, shape))[stack]
    assert spelled.code == code and (code or spelled.note)


@pytest.mark.parametrize(("length", "uneven"), [(8, False), (6, True), (5, True)])
def test_pytorch_cannot_scatter_uneven_strided_pieces(length, uneven):
    note = spellings(Layout(sm.ProcessMesh.parse("tp=2"), "S0/2", (length,)))["PyTorch"].note
    assert ("src_data_rank=None" in note) == uneven
