"""What values can show, a layout file can declare. It is then enforced."""

from dataclasses import replace

import pytest

from simmesh.formats import DumpError
from simmesh.formats.layout_file import read_layout_file
from tests.dumps.folders import GOLDEN
from tests.dumps.stacks import Stack

pytestmark = pytest.mark.one_process
OUT, WEIGHT = '[pieces."*out*"]\n', '[pieces."layers.?.attn.?.weight"]\n'
FUSED = '[rename]\n"qkv." = ["q.", "k.", "v."]\n' + "".join(
    f'[pieces."layers.?.attn.{name}.weight"]\nplacements = "R,R,R,S0"\n'
    f"part = {{ shares = [2, 1, 1], index = {index}, groups = 2 }}\n"
    for index, name in enumerate("qkv")
)
# A stack, what declares it, and how another stack differs that the declaration must refuse.
CASES = {
    "zigzag": (
        Stack(cp=3, tokens="zigzag"),
        OUT + 'placements = "R,R,S1,R"\nzigzag = "cp"',
        {"tokens": "plain"},
    ),
    "strided": (
        Stack(dp=2, samples="strided"),
        OUT + 'placements = "R,S0,R,R"\nstrided = "dp"',
        {"samples": "plain"},
    ),
    "sequence-first micro-batches": (
        Stack(dp=2, micro_batches=2, sequence_first=True),
        OUT + 'placements = "R,S0,R,R"\naxes = [1, 0, 2]\nmicro_batches = 0',
        {"sequence_first": False},
    ),
    "transposed": (
        Stack(tp=2, weights="transposed"),
        WEIGHT + 'placements = "R,R,R,S0"\naxes = [1, 0]',
        {"weights": "rows"},
    ),
    "padded": (
        Stack(tp=2, weights="padded"),
        WEIGHT + 'placements = "R,R,R,S0"\npadded = true',
        {"weights": "interleaved"},
    ),
    "flat": (
        Stack(dp=2, weights="flat"),
        WEIGHT + 'placements = "R,S0,R,R"\nflat = true\npadded = true',
        {"weights": "rows"},
    ),
    "repeated": (
        Stack(tp=4, weights="repeated"),
        WEIGHT + 'mesh = "kv=2,copies=2"\nplacements = "S0,R"',
        {"weights": "rows"},
    ),
    "grouped": (Stack(tp=2, weights="grouped"), FUSED, {"weights": "fused"}),
}


def layout_for(stack, text, folder):
    (folder / "layout.toml").write_text(f'format = 2\nmesh = "{stack.mesh}"\n{text}\n')
    return folder / "layout.toml"


@pytest.mark.parametrize(("stack", "text", "other"), CASES.values(), ids=CASES)
def test_a_declared_arrangement(tmp_path, stack, text, other):
    layout = layout_for(stack, text, tmp_path)
    report = stack.check(stack.deal(stack.result()), layout=layout)
    assert report.ok and not report.notes, report  # nothing had to be found by value
    assert stack.check(replace(stack, **other).deal(stack.result()), layout=layout).first


def test_renames_by_glob_and_by_rank(tmp_path):
    stack = Stack(pp=2, foreign=True)
    text = '[rename]\n"blocks.*.mixer" = "layers.*.attn"\n"blocks.*.ln" = "layers.*.norm"\n'
    text += 'blocks = "layers"\nkernel = "weight"\n[rename_on."1"]\n"blocks.0." = "blocks.1."'
    report = stack.check(stack.deal(stack.result()), layout=layout_for(stack, text, tmp_path))
    assert report.ok and not report.notes, report


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (OUT + "flat = true", "has no placements"),
        ('[pieces]\nout = "S0"', "a table for each entry"),
        (OUT + 'placements = "R,R,R,R"\nzigzag = "cp"', "no mesh dim that its placements shard"),
        (OUT + 'placements = "R,R,R,R"\nzigzig = "cp"', "unknown key 'zigzig'"),
        (OUT + 'placements = "R,R,R,R"\naxes = [1, 1]', "an order of the reference's axes"),
        (OUT + 'placements = "R,R,R,P"\nflat = true', "only the placements S0 and R"),
        (OUT + 'placements = "R,R,R,R"\npadded = "yes"', "true or false"),
        (OUT + 'placements = "R,R,R,R"\npart = { shares = [1], index = 1 }', "one of the shares"),
        (OUT + 'mesh = "ep=3"\nplacements = "R"', "the same ranks"),
        ('[rename_on."7"]\na = "b"', "give ranks of"),
        ('[rename]\na = "*.b"', "no more \\* than"),
    ],
    ids=range(11),
)
def test_a_bad_declaration(tmp_path, text, complaint):
    with pytest.raises(DumpError, match=f"layout.toml: .*{complaint}"):
        read_layout_file(layout_for(Stack(cp=2), text, tmp_path))


def test_a_file_of_each_format_opens():
    one, two = (read_layout_file(GOLDEN / "formats" / f"layout{n}.toml") for n in (1, 2))
    assert one.rename == {"model.": ("",)} and not one.pieces
    assert two.pieces["*.out"].zigzag == "cp" and two.rename_on[3] == {"layers.0.": ("layers.1.",)}
