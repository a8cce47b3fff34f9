"""An odd entry is skipped and listed, and tensors are found wherever they sit."""

import argparse
import collections
import datetime
import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest

from simmesh.formats import read_tensors
from tests.formats.samples import FORMATS, WHOLE, assert_same, loaded, safetensors_file, zipped

pytestmark = pytest.mark.one_process


@pytest.fixture
def pickled(tmp_path):
    def save(saved, protocol=4):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved, protocol))
        return tmp_path / "a.pkl"

    return save


def test_a_torch_file_with_many_odd_entries():
    file = read_tensors(FORMATS / "odd.pt")
    assert list(file.tensors) == ["w", "state.mean", "top.0", "top.1"]
    assert file.tensors["state.mean"].load().tolist() == (WHOLE + 1).tolist()
    reasons = {"state": "settings", "extra": "BytesIO", "sparse": "sparse", "half": "complex32"}
    assert file.skipped.keys() == reasons.keys()
    assert all(word in file.skipped[name] for name, word in reasons.items())


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    ("saved", "name"),
    [
        (argparse.Namespace(inner=argparse.Namespace(mean=[WHOLE]), rank=3), "x.inner.mean.0"),
        (collections.OrderedDict(a=WHOLE), "x.a"),
        (collections.UserDict(a=WHOLE), "x.data.a"),
        (collections.deque([WHOLE]), "x.0"),
        ({(0, "a"): WHOLE}, "x.(0, 'a')"),
        ({((1, (2.5,)), None): WHOLE}, "x.((1, (2.5,)), None)"),
        ({np.int64(3): WHOLE}, "x.3"),
        ({np.str_("up"): WHOLE}, "x.up"),
        ({(np.uint8(1), 2): WHOLE}, "x.(1, 2)"),
        ({np.float32: WHOLE}, "x.numpy.float32"),
        ({datetime.date(2020, 1, 1): WHOLE}, "x.0"),
        (np.array({"a": WHOLE}), "x.a"),
    ],
)
def test_a_tensor_is_found_wherever_it_sits(pickled, saved, name, protocol):
    assert_same(loaded(pickled({"x": saved}, protocol)), {name: WHOLE})


class Holder:
    held = None


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", [set, frozenset])
def test_a_set_is_listed_only_if_it_has_tensors(pickled, kind, protocol):
    (holder := Holder()).held = WHOLE
    file = read_tensors(pickled({"names": kind({"a", 1}), "held": kind({holder})}, protocol))
    assert not file.tensors and list(file.skipped) == ["held"]


def test_a_masked_array_is_not_read_without_its_mask(pickled):
    assert "masked" in read_tensors(pickled({"w": np.ma.masked_less(WHOLE, 3)})).skipped["w"]


def test_a_second_pickle_in_the_file_is_listed(pickled):
    path = pickled({"w": WHOLE})
    path.write_bytes(path.read_bytes() * 2)
    assert_same(loaded(path), {"w": WHOLE})
    assert "follows the first pickle" in read_tensors(path).skipped["..."]


def test_numbers_in_an_object_are_settings_and_are_listed_as_such(pickled):
    args = argparse.Namespace(rank=3, seed=np.int64(7), sizes=[1, 2], more={"tp": 2})
    file = read_tensors(pickled({"args": args, "loss": 0.5}))
    assert list(file.tensors) == ["loss"] and list(file.skipped) == ["args"]


def test_an_object_of_tensors_alone_is_not_listed(pickled):
    assert read_tensors(pickled(argparse.Namespace(a=WHOLE, b=None))).skipped == {}


def test_a_class_that_is_only_named_like_one_of_torchs_is_an_object(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"(dp0\nVx\ncmine\nSize\n((I1\nI2\nttRs.")
    assert "mine.Size" in read_tensors(tmp_path / "a.pkl").skipped["x"]


def test_a_container_that_holds_itself_is_read_once(pickled):
    loop = {"w": WHOLE}
    loop["again"] = [loop]
    assert_same(loaded(pickled(loop)), {"w": WHOLE})


def test_a_shared_container_is_read_under_each_of_its_names(pickled):
    shared = {"w": WHOLE}
    assert_same(loaded(pickled({"a": shared, "b": shared})), {"a.w": WHOLE, "b.w": WHOLE})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, "pickle"])
def test_arrays_that_are_no_numbers_cost_only_themselves(tmp_path, pickled, save):
    odd = {"table": np.zeros(2, "i4," * 1000), "when": np.zeros(2, "M8[s]")}
    odd |= {"nibbles": np.zeros(2, ml_dtypes.int4)}
    arrays = {"w": WHOLE, "bias": None, "note": "text", **odd}
    if save == "pickle":
        path = pickled(arrays)
    else:
        odd["scale"] = arrays["scale"] = np.ones(2, ml_dtypes.float8_e5m2)
        save(path := tmp_path / "a.npz", **arrays)
    assert_same(loaded(path), {"w": WHOLE})
    assert read_tensors(path).skipped.keys() == odd.keys()


def test_a_dict_that_np_save_pickled(tmp_path):
    np.save(tmp_path / "a.npy", {"w": WHOLE, "loss": 0.5})
    assert_same(loaded(tmp_path / "a.npy"), {"w": WHOLE, "loss": np.array(0.5)})


def test_another_file_in_an_npz(tmp_path):
    np.save(array := io.BytesIO(), WHOLE)
    (tmp_path / "a.npz").write_bytes(zipped({"w.npy": array.getvalue(), "README": "text"}))
    assert_same(loaded(tmp_path / "a.npz"), {"w": WHOLE})


def test_an_unknown_dtype_of_safetensors(tmp_path):
    header = {
        name: {"dtype": code, "shape": [2], "data_offsets": ends}
        for name, code, ends in [("w", "U8", [0, 2]), ("packed", "F4", [2, 3])]
    }
    (tmp_path / "a").write_bytes(safetensors_file(json.dumps(header), b"\1\2\3"))
    assert_same(loaded(tmp_path / "a"), {"w": np.array([1, 2], "uint8")})
    assert "F4" in read_tensors(tmp_path / "a").skipped["packed"]
