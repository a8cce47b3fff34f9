"""A dump of each format still opens whole, and notes that make no sense are refused."""

import json

import pytest

from simmesh.formats import DumpError, read_tensors, write_safetensors
from simmesh.formats.stored import Claim, Origin
from tests.formats.samples import FORMATS, WHOLE, assert_same, loaded, safetensors_file

pytestmark = pytest.mark.one_process
W = WHOLE.astype("float32")
ARRAYS = {"scores": W, "ids": W.argmax(1), "grad.w": -W, "phases": 1j * WHOLE[0]}


@pytest.mark.parametrize("version", [1, 2])
def test_a_dump_of_each_format(version):
    path = FORMATS / f"format{version}.safetensors"
    file, new = read_tensors(path), version == 2
    assert_same(loaded(path), ARRAYS)
    assert file.ordered and file.routes == {"ids": "scores"}
    assert file.tensors["scores"].claim == Claim(("S0",), (1,), ("dp",), (0,) if new else None)
    assert file.tensors["grad.w"].claim == Claim(("P",), ())
    assert file.tensors["grad.w"].origin == (
        Origin("gradient", "w", 1, "train.py:7") if new else None
    )
    assert file.skipped == ({"jagged": "a nested tensor"} if new else {})


def test_what_is_written_is_read_again(tmp_path):
    old = read_tensors(FORMATS / "format2.safetensors")
    claims = {name: tensor.claim for name, tensor in old.tensors.items() if tensor.claim}
    origins = {"grad.w": Origin("update", "w", 2, start=5)}
    write_safetensors(tmp_path / "a", old.tensors, claims, old.routes, origins, old.skipped)
    new = read_tensors(tmp_path / "a")
    assert_same(loaded(tmp_path / "a"), ARRAYS)
    assert (new.routes, new.skipped) == (old.routes, old.skipped)
    assert new.tensors["scores"].claim == claims["scores"]
    assert new.tensors["grad.w"].origin == origins["grad.w"]


def claim(**changes):
    return {"claims": {"w": {"placements": ["S0"], "mesh_shape": [2]} | changes}}


@pytest.mark.parametrize(
    "notes",
    [
        {"format": "2"},
        {"order": [["w"]]},
        {"routes": {"w": [1]}},
        {"routes": ["w"]},
        {"claims": {"w": 5}},
        claim(placements="R"),
        claim(placements=["Q"]),
        claim(placements=["R", "R"]),
        claim(mesh_shape=[0]),
        claim(mesh_shape=[10**9]),
        claim(dim_names=["dp", "tp"]),
        claim(ranks=[1, 1]),
        claim(norm="2"),
        claim(colour="red"),
        {"origins": {"w": {"role": "weight"}}},
        {"origins": {"w": {"role": "input", "step": -1}}},
        {"origins": {"w": {"role": "input", "of": 3}}},
        {"skipped": {"w": None}},
    ],
    ids=str,
)
def test_notes_that_make_no_sense_are_refused_by_their_name(tmp_path, notes):
    header = json.dumps({"__metadata__": {"simmesh": json.dumps(notes)}})
    (tmp_path / "a").write_bytes(safetensors_file(header))
    with pytest.raises(DumpError, match=f"the {next(iter(notes))} in its simmesh metadata"):
        read_tensors(tmp_path / "a")
