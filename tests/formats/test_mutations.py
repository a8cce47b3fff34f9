"""A spoiled file or notation gets a verdict or one clear refusal: soon, and in little memory."""

import json
import pickle
import random
import resource
import shutil
import signal
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.conformance import make_vectors
from simmesh.conformance.vectors import chosen_kinds
from simmesh.formats import read_tensors
from tests.formats import mutating
from tests.formats.samples import BF16, FORMATS, WHOLE, command
from tests.support import ROOT

pytestmark = pytest.mark.one_process
SECONDS, MEGABYTES = 5, 300
# A seed and not Hypothesis's own choices, which are drawn towards the start of a file.
mutations = given(rng=st.integers().map(random.Random))
few, many = (settings(max_examples=int(settings().max_examples * n)) for n in (1 / 4, 4))


class TooSlow(BaseException):
    """Not an Exception, which the command would turn into a refusal."""


@contextmanager
def capped():
    def stop(*_):
        raise TooSlow(f"over {SECONDS} s of CPU")

    pages = int(Path("/proc/self/statm").read_text().split()[0])
    old_limit, old_handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, stop),
    )
    most = pages * resource.getpagesize() + MEGABYTES * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (most, old_limit[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, old_handler)
        resource.setrlimit(resource.RLIMIT_AS, old_limit)


def assert_answered(*arguments):
    with capped():
        status, out, err = command(*arguments, "--json")
    answer = json.loads(out)
    assert status in (0, 1, 2) and answer["ok"] == (status == 0)
    if "error" in answer:
        assert status == 2 and err == f"simmesh: error: {answer['error']}\n"
        assert "fault of simmesh" not in err and "out of memory" not in err, err


@contextmanager
def spoiled(path, spoil):
    sound = path.read_bytes()
    path.write_bytes(spoil(sound))
    try:
        yield
    finally:
        path.write_bytes(sound)


ARRAYS = {"w": WHOLE.astype("float32").T, "half": WHOLE.astype(BF16), "ids": WHOLE[0]}
MADE = {
    "a.npy": lambda path: np.save(path, ARRAYS["w"]),
    "objects.npy": lambda path: np.save(path, ARRAYS),
    "a.npz": lambda path: np.savez_compressed(path, **ARRAYS),
    "2.pkl": lambda path: path.write_bytes(pickle.dumps({"a": [ARRAYS], "loss": 0.5}, 2)),
    "5.pkl": lambda path: path.write_bytes(pickle.dumps({"a": [ARRAYS], "loss": 0.5}, 5)),
}
FILES = """
    view.pt odd.pt legacy.pt tensor.pkl dtensor_rank1.pt format1.safetensors format2.safetensors
    state.pdparams split.pdparams list.pdtensors binary.pdtensor
"""
FOLDERS = """
    dcp_safetensors dcp_no_collectives dcp_hf_shards paddle_flex megatron deepspeed dtensors
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(FORMATS, tmp_path_factory.mktemp("mutations") / "formats")
    for name, make in MADE.items():
        make(folder / name)
    return folder


@pytest.mark.parametrize("name", [*FILES.split(), *MADE])
@mutations
def test_a_tensor_file(folder, name, rng):
    sound, ranks = folder / name, folder / "ranks" / name
    reference, rank = ranks / f"reference{sound.suffix}", ranks / f"rank0{sound.suffix}"
    ranks.mkdir(parents=True, exist_ok=True)
    rank.write_bytes(mutating.of_file(rng, sound.read_bytes()))
    reference.write_bytes(rng.choice([sound, rank]).read_bytes())
    assert_answered("check", reference, ranks, "--mesh", "dp=1")


@pytest.mark.parametrize("name", FOLDERS.split())
@mutations
def test_a_checkpoint(folder, name, rng):
    files = sorted(path for path in (folder / name).rglob("*") if path.is_file())
    file = rng.choice([*files, *(path for path in files if "metadata" in path.name)])
    reference = {"deepspeed": "deepspeed.npz", "dtensors": "dtensors/rank1.pt"}.get(name, name)
    with spoiled(file, partial(mutating.of_file, rng)):
        assert_answered("check", FORMATS / reference, folder / name, "--mesh", "dp=2")


LAYOUT = """format = 1
mesh = "dp=1,tp=1 [0]"
precision = "fp32"
tolerance = 0.05
ignore = ["phases"]
[placements]
"grad.*" = "P,S0/2"
scores = ["Shard(dim=1)", "R"]
[tolerances]
"grad.w" = 0.1
[routes]
ids = "scores"
[rename]
"model." = ""
"""


@many
@mutations
def test_a_layout_file(folder, rng):
    (folder / "one").mkdir(exist_ok=True)
    shutil.copy(folder / "format1.safetensors", folder / "one/rank0.safetensors")
    text = mutating.of_text(rng, LAYOUT).encode()
    (folder / "layout.toml").write_bytes(
        text if rng.random() < 0.8 else mutating.of_bytes(rng, text)
    )
    paths = [folder / name for name in ("format1.safetensors", "one")]
    assert_answered("check", *paths, "--layout", folder / "layout.toml")


@many
@mutations
def test_the_notation(rng):
    words = ["8,6", "dp=2,tp=2 [0,2,1,3]", "S0/2@1,Shard(dim=0, shard_order=0)", "Pavg,S-1"]
    at = rng.randrange(len(words))
    words[at] = mutating.of_text(rng, words[at])
    assert_answered(
        "explain", f"--shape={words[0]}", f"--mesh={words[1]}", f" {words[2]}", f" {words[3]}"
    )


@cache
def vectors(kind):
    """A case of each of the kind's ops, and the right answers."""
    vectors = make_vectors(0, [kind])
    cases = list({case["input"].get("op"): case for case in vectors["cases"]}.values())
    answers = {"format": vectors["format"], "answers": {c["id"]: c["expected"] for c in cases}}
    return [vectors | {"cases": cases}, answers]


@pytest.mark.parametrize("kind", chosen_kinds(()))
@mutations
def test_conformance_vectors_and_answers(folder, kind, rng):
    paths, at = [folder / "vectors.json", folder / "answers.json"], rng.randrange(2)
    for path, content in zip(paths, vectors(kind), strict=True):
        path.write_text(json.dumps(content))
    with spoiled(paths[at], partial(mutating.of_file, rng)):
        assert_answered("golden", "grade", *paths)


MODELS = sorted(path.parent for path in ROOT.glob("golden/models/*/model.safetensors"))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "1.safetensors"])
@mutations
def test_a_models_folder(tmp_path_factory, name, rng):
    sound, model = rng.choice(MODELS), tmp_path_factory.mktemp("model")
    shutil.copy(sound / "config.json", model)
    weights = shutil.copy(sound / "model.safetensors", model / "1.safetensors")
    index = {"weight_map": dict.fromkeys(read_tensors(weights).tensors, weights.name)}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    (model / name).write_bytes(mutating.of_file(rng, (model / name).read_bytes()))
    with capped(), suppress(ValueError), np.errstate(all="ignore"):
        assert sm.load_pretrained(model)(np.array([[1, 0, 2]])).shape[:2] == (1, 3)


@few
@mutations
def test_a_config_that_verify_trains(folder, rng):
    model = shutil.copytree(ROOT / "golden/models/mixtral", folder / "model", dirs_exist_ok=True)
    with spoiled(model / "config.json", partial(mutating.of_file, rng)):
        assert_answered("verify", model, "--mesh", "dp=1")
