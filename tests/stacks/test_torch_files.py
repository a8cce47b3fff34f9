"""What real `torch.save` calls, and plain pickles, put beside plain tensors."""

import argparse
import collections
import dataclasses
import enum
import io
import pathlib
import pickle

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from simmesh.formats import read_tensors, write_safetensors

pytestmark = pytest.mark.filterwarnings("ignore")
W = torch.arange(12.0).reshape(3, 4)


def without_checksums(saved, path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(saved, path)
    finally:
        torch.serialization.set_crc32_options(True)


WRITERS = {
    "zip": torch.save,
    "no checksums": without_checksums,
    "protocol 5": lambda saved, path: torch.save(saved, path, pickle_protocol=5),
    "legacy": lambda saved, path: torch.save(saved, path, _use_new_zipfile_serialization=False),
    "pickle 2": lambda saved, path: path.write_bytes(pickle.dumps(saved, 2)),
    "pickle 5": lambda saved, path: path.write_bytes(pickle.dumps(saved, 5)),
}


@pytest.fixture(params=WRITERS)
def saved_and_read(request, tmp_path):
    def through(saved):
        WRITERS[request.param](saved, tmp_path / "rank0.pt")
        file = read_tensors(tmp_path / "rank0.pt", widen=True)
        return {name: tensor.load() for name, tensor in file.tensors.items()}, file.skipped

    return through


def test_a_routers_topk_and_the_version_of_torch(saved_and_read):
    scores = torch.tensor([[0.5, 2.0, 1.0]])
    saved = {"top": scores.topk(2), "best": scores.max(1), "version": torch.__version__}
    expected = {"top.0": [[2, 1]], "top.1": [[1, 2]], "best.0": [2], "best.1": [1]}
    np.testing.assert_equal(saved_and_read(saved), (expected, {}))


def test_views_of_every_kind(saved_and_read):
    complex_ = torch.complex(W, -W)
    views = {"t": W.T, "part": W[1:, ::2], "expanded": W[0].expand(5, 4), "scalar": W[1, 1]}
    views |= {"conj": complex_.conj(), "neg": complex_.clone().conj().imag, "empty": W[:0]}
    views |= {"bf16": W.bfloat16()[1:].T, "neg_bf16": W.bfloat16()._neg_view(), "bool": W > 3}
    expected = {
        name: (view.float() if view.dtype == torch.bfloat16 else view).numpy(force=True)
        for name, view in views.items()
    }
    np.testing.assert_equal(saved_and_read(views), (expected, {}))


@dataclasses.dataclass
class Output:
    hidden: object
    count: object = None


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    hidden: object


class Kind(enum.Enum):
    DECODER = 1


class Labelled(torch.Tensor):
    pass


class Table(dict):
    pass


Pair = collections.namedtuple("Pair", "first second")


def model_output():
    from transformers.modeling_outputs import CausalLMOutput

    return CausalLMOutput(logits=W)


def linear():
    layer = torch.nn.Linear(4, 3, bias=False)
    layer.weight.data = W
    layer.parent = [model := torch.nn.Sequential(layer)]
    return model


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: argparse.Namespace(mean=W, rank=3), "x.mean"),
        (lambda: Output(Output([W], 7)), "x.hidden.hidden.0"),
        (lambda: Slotted(W), "x.0"),
        (lambda: Pair(None, W), "x.1"),
        (lambda: Table(a=W), "x.a"),
        (lambda: collections.deque([W]), "x.0"),
        (lambda: collections.defaultdict(list, a=[W]), "x.a.0"),
        (lambda: {Kind.DECODER: W}, "x.Kind(1)"),
        (lambda: {(0, "a"): W}, "x.(0, 'a')"),
        (lambda: {torch.nn.Parameter(W + 1): {"exp_avg": W}}, "x.0.exp_avg"),
        (lambda: {(torch.bfloat16, torch.float32): W}, "x.(torch.bfloat16, torch.float32)"),
        (lambda: W.as_subclass(Labelled), "x"),
        (lambda: torch.nn.Parameter(W), "x"),
        (lambda: np.array([None, {"a": W.numpy()}], object), "x.1.a"),
        (model_output, "x.logits"),
        (linear, "x.0.weight"),
    ],
)
def test_a_tensor_is_found_wherever_it_sits(saved_and_read, make, name):
    np.testing.assert_equal(saved_and_read({"x": make()})[0], {name: W.numpy()})


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: io.BytesIO(b"extra state"), "BytesIO"),
        (lambda: argparse.Namespace(kind=Kind.DECODER, path=pathlib.Path("a")), "Namespace"),
        (W.to_sparse, "sparse"),
        (W.to_sparse_csr, "sparse"),
        (lambda: torch.quantize_per_tensor(W, 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.nested.nested_tensor([W, W[:1]]), "nested"),
        (lambda: torch.nested.nested_tensor([W, W[:1]], layout=torch.jagged), "nested"),
        (lambda: W.to("meta"), "meta"),
        (lambda: {W}, "a set"),
        (W.storage, "storage"),
        (lambda: W.to(torch.complex32), "complex32"),
        (lambda: W.to(torch.float8_e8m0fnu), "e8m0"),
        (lambda: torch.Generator(), None),
    ],
)
def test_an_odd_entry_costs_only_itself(saved_and_read, make, why):
    found, skipped = saved_and_read({"odd": make(), "w": W})
    np.testing.assert_equal(found["w"], W.numpy())
    assert why is None or (list(found) == ["w"] and why in skipped["odd"])


def test_a_pending_collective_is_read_with_a_doubt(tmp_path):
    torch.save({"t": AsyncCollectiveTensor(W)}, tmp_path / "rank0.pt")
    assert "pending" in read_tensors(tmp_path / "rank0.pt").tensors["t"].doubt


def test_an_array_of_jax_in_a_pickle(tmp_path):
    import jax.numpy as jnp

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": jnp.asarray(W.numpy(), jnp.bfloat16)}))
    tensor = read_tensors(tmp_path / "a.pkl", widen=True).tensors["w"]
    assert tensor.dtype_name == "bfloat16"
    np.testing.assert_array_equal(tensor.load(), W)


def test_safetensors_both_ways(tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.torch.save_file({"w": W, "scales": W.to(torch.float8_e8m0fnu)}, path)
    file = read_tensors(path)
    assert list(file.tensors) == ["w"] and "F8_E8M0" in file.skipped["scales"]
    write_safetensors(path, {"w": W.numpy(), "phases": 1j * np.arange(3)})
    theirs = safetensors.torch.load_file(path)
    assert torch.view_as_complex(theirs["phases"]).tolist() == [0, 1j, 2j]
    assert theirs["w"].equal(W)
