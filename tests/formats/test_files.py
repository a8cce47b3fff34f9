import gzip
import io
import json
import os
import pickle
import shutil
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest

from simmesh.formats import DumpError, read_tensors, write_safetensors
from tests.formats.samples import BF16, FORMATS, WHOLE, assert_same, loaded, normal

pytestmark = pytest.mark.one_process
DTYPES = [BF16, "float16", "float32", "float64", "complex128", "int64", "uint8", "bool"]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("rank1.pt", {"w": WHOLE[2:4].astype(BF16)}),
        ("rank3.pt", {"w": WHOLE[:0].astype(BF16)}),
        ("view.pt", {"w": WHOLE[1:, 1:].T.astype(BF16)}),
        ("dtensor_rank1.pt", {"w": WHOLE[2:4].astype(BF16)}),
        ("dcp", {"w": WHOLE.astype(BF16)}),
        ("rank2.safetensors", {"w": WHOLE[4:].astype(BF16)}),
        ("fp8.safetensors", {"w": WHOLE.astype(ml_dtypes.float8_e4m3fn)}),
        ("state.pdparams", {"w": WHOLE[:2].astype(BF16)}),
        ("one.pdtensor", {"tensor": WHOLE[:2].astype(BF16)}),
        ("list.pdtensors", {"0": WHOLE[:2].astype(BF16), "1": WHOLE[:2].astype("float32")}),
        ("binary.pdtensor", {"tensor": np.arange(24).reshape(4, 6).astype(BF16)}),
        ("legacy.pt", {"w": WHOLE.T.astype(BF16), "ids": WHOLE}),
        ("tensor.pkl", {"w": WHOLE.astype(BF16)}),
        ("unchecked.pt", {"w": WHOLE.astype("float32")}),
    ],
)
def test_files_that_the_frameworks_wrote(file, expected):
    assert_same(loaded(FORMATS / file), expected)


def test_a_parameter_that_paddle_split_is_joined():
    w = np.array([[1, 2, 3], [4, 6, -8]], "float32")
    assert_same(dict(sorted(loaded(FORMATS / "split.pdparams").items())), {"b": w[0], "w": w})


def test_widening_is_exact_for_every_bfloat16(tmp_path):
    every = np.arange(2**16, dtype=np.uint16).view(BF16)
    write_safetensors(tmp_path / "a.safetensors", {"w": every, "scalar": every[300]})
    w, scalar = read_tensors(tmp_path / "a.safetensors", widen=True).tensors.values()
    assert (w.dtype, w.dtype_name) == (np.float32, "bfloat16")
    assert w.load().tobytes() == every.astype(np.float32).tobytes()
    assert scalar.load().shape == () and scalar.load() == every[300]


def test_a_pickled_dtensor_brings_its_placements():
    claim = read_tensors(FORMATS / "dtensor_rank1.pt").tensors["w"].claim
    assert (claim.placements, claim.mesh_shape) == (("S0",), (4,))


def pickler(protocol):
    return lambda path, arrays: path.write_bytes(pickle.dumps(arrays, protocol))


@pytest.mark.parametrize(
    "write",
    [
        write_safetensors,
        lambda path, arrays: np.savez(path, **arrays),
        lambda path, arrays: np.savez_compressed(path, **arrays),
        *map(pickler, (0, 2, 4, 5)),
    ],
)
def test_round_trip_keeps_values_dtypes_and_order(tmp_path, write):
    arrays = {f"z.{dtype}": normal(0, (3, 100), dtype) for dtype in DTYPES}
    arrays |= {"0-d": np.array(2.5), "empty": np.zeros((0, 3)), "fortran": normal(1, (4, 3)).T}
    arrays["permuted"] = normal(2, (5, 10, 12)).transpose(1, 0, 2)
    write(tmp_path / "dump.npz", arrays)  # the content decides the format
    assert_same(loaded(tmp_path / "dump.npz"), arrays)


def test_big_endian_npy(tmp_path):
    np.save(tmp_path / "a.npy", WHOLE.astype(">f4"))
    assert_same(loaded(tmp_path / "a.npy"), {"tensor": WHOLE.astype("float32")})


def test_nested_containers_and_python_numbers(tmp_path):
    pickler(4)(tmp_path / "a.pkl", {"a": {"b": [WHOLE, None]}, "loss": 0.5, "note": "text"})
    assert_same(loaded(tmp_path / "a.pkl"), {"a.b.0": WHOLE, "loss": np.array(0.5)})


def test_a_folder_of_bare_arrays_is_named_by_its_files(tmp_path):
    (tmp_path / "grad").mkdir()
    np.save(tmp_path / "grad" / "w.npy", WHOLE)
    np.savez(tmp_path / "more.npz", out=WHOLE)
    assert_same(loaded(tmp_path), {"grad.w": WHOLE, "out": WHOLE})


def test_a_pickle_is_listed_without_loading_its_arrays(tmp_path):
    pickler(4)(tmp_path / "a.pdparams", {"a": np.ones(1 << 20), "b": np.ones(1 << 20)})
    tracemalloc.start()
    tensors = read_tensors(tmp_path / "a.pdparams").tensors
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert tensors["b"].load().sum() == 1 << 20


class Runs:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", [0, 2, 4])
@pytest.mark.parametrize("function", [os.mkdir, eval, exec])
def test_a_pickle_never_runs_code(tmp_path, function, protocol, zipped):
    mark, path = tmp_path / "ran", tmp_path / "rank0.pt"
    argument = str(mark) if function is os.mkdir else f"open({str(mark)!r}, 'w')"
    path.write_bytes(data := pickle.dumps({"w": Runs(function, (argument,))}, protocol))
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", data)
    assert read_tensors(path).skipped["w"].endswith(function.__name__)
    assert not mark.exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_uint16_is_bfloat16_in_paddles_files_alone(tmp_path, protocol):
    bits = WHOLE.astype(BF16).view("uint16")
    for name in ("a.pdparams", "a.pkl"):
        pickler(protocol)(tmp_path / name, {"w": bits})
    assert_same(loaded(tmp_path / "a.pdparams"), {"w": WHOLE.astype(BF16)})
    assert_same(loaded(tmp_path / "a.pkl"), {"w": bits})


def test_paddles_dense_tensor_is_read_without_its_eval(tmp_path):
    pickler(4)(tmp_path / "a.pdtensor", Runs(eval, ("data", {"data": WHOLE})))
    assert_same(loaded(tmp_path / "a.pdtensor"), {"tensor": WHOLE})


@pytest.mark.parametrize("file", ["rank0.pt", "rank0.safetensors", "state.pdparams"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.5, 0.99])
def test_a_truncated_file_is_refused_by_name(tmp_path, file, kept):
    data = (FORMATS / file).read_bytes()
    (tmp_path / file).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(DumpError, match=rf"{file}: .*(truncated|empty)"):
        read_tensors(tmp_path / file)


def safetensors_with(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


def npy_claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    return file.getvalue() + bytes(8)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (gzip.compress(bytes(100)), "gzip"),
        (b"<!DOCTYPE html><title>404</title>", "not a tensor file"),
        ((1 << 60).to_bytes(8, "little") + b"{}", "header claims"),
        (
            safetensors_with({"w": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 8]}}),
            "claims",
        ),
        (
            safetensors_with({"w": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}}),
            "not a shape",
        ),
        (safetensors_with({"__metadata__": {"simmesh": '{"format": 99}'}}), "upgrade simmesh"),
        (npy_claiming((10**12,)), "claims"),
        (npy_claiming((2,)).replace(b"<f4", b",f4"), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_lying_file_is_refused(tmp_path, data, complaint):
    (tmp_path / "a.safetensors").write_bytes(data)
    with pytest.raises(DumpError, match=f"a.safetensors: .*{complaint}"):
        read_tensors(tmp_path / "a.safetensors")


def test_a_torch_storage_shorter_than_its_tensor_is_refused(tmp_path):
    with (
        zipfile.ZipFile(FORMATS / "rank0.pt") as old,
        zipfile.ZipFile(tmp_path / "a.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name)[: 2 if name.endswith("data/0") else None])
    with pytest.raises(DumpError, match="claims 12 bytes of a storage that holds 2"):
        read_tensors(tmp_path / "a.pt")


@pytest.mark.parametrize(
    ("lost", "complaint"), [("__1_0.distcp", "is missing"), (".metadata", "no .metadata")]
)
def test_an_incomplete_checkpoint_is_refused(tmp_path, lost, complaint):
    shutil.copytree(FORMATS / "dcp", tmp_path / "dcp", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(DumpError, match=complaint):
        read_tensors(tmp_path / "dcp")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_safetensors(tmp_path / "a.safetensors", {"w": WHOLE})
    with pytest.raises(DumpError, match="cannot store 'w'"):
        write_safetensors(tmp_path / "a.safetensors", {"w": np.array(["text"])})
    assert_same(loaded(tmp_path / "a.safetensors"), {"w": WHOLE})
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]


@pytest.mark.parametrize("change", [lambda data: data[:-4], lambda data: None])
def test_a_file_that_changes_after_it_was_listed_is_named(tmp_path, change):
    write_safetensors(path := tmp_path / "a.safetensors", {"w": WHOLE})
    tensor, data = read_tensors(path).tensors["w"], change(path.read_bytes())
    path.write_bytes(data) if data else path.unlink()
    with pytest.raises((DumpError, OSError), match=r"a\.safetensors"):
        tensor.load()
