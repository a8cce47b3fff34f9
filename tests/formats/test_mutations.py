"""A spoiled file or notation gets a verdict or one clear refusal: soon, and in little memory."""

import json
import pickle
import random
import resource
import shutil
import signal
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import simmesh as sm
from simmesh.conformance import make_vectors
from simmesh.conformance.vectors import chosen_kinds
from simmesh.formats import read_tensors, write_safetensors
from tests.formats import mutating
from tests.formats.samples import BF16, FORMATS, WHOLE, command, normal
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


@cache
def assert_judged(*arguments, expected=0):
    """Were the sound input refused, every spoiled one would be too, and prove nothing."""
    status, out, err = command(*arguments)
    assert status == expected, out + err


@contextmanager
def spoiled(rng, path, spoil=mutating.of_file):
    sound = path.read_bytes()
    path.write_bytes(spoil(rng, sound))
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
    ranks = folder / "ranks" / name
    ranks.mkdir(parents=True, exist_ok=True)
    reference, rank = (shutil.copy(folder / name, ranks / f"{s}.{name}") for s in ("one", "rank0"))
    arguments = ("check", reference, ranks, "--mesh", "dp=1")
    if name != "dtensor_rank1.pt":  # which is of a larger mesh
        assert_judged(*arguments)
    with spoiled(rng, rank):
        if rng.random() < 0.5:
            shutil.copy(rank, reference)
        assert_answered(*arguments)


@pytest.mark.parametrize("name", FOLDERS.split())
@mutations
def test_a_checkpoint(folder, name, rng):
    files = sorted(path for path in (folder / name).rglob("*") if path.is_file())
    file = rng.choice([*files, *(path for path in files if "metadata" in path.name)])
    reference = {"deepspeed": "deepspeed.npz", "dtensors": "dtensors/rank1.pt"}.get(name, name)
    arguments = ("check", FORMATS / reference, folder / name, "--mesh", "dp=2")
    if name != "dtensors":  # which has no reference
        assert_judged(*arguments)
    with spoiled(rng, file):
        assert_answered(*arguments)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return shutil.copytree(ROOT / "golden/recordings/v1", tmp_path_factory.mktemp("record") / "v1")


@mutations
def test_a_recording(recordings, rng):
    files = sorted(recordings.glob("*/*"))
    arguments = ("check", recordings / "reference", recordings / "parallel")
    assert_judged(*arguments, expected=1)  # the parallel run has a bug
    with spoiled(rng, rng.choice([*files, *(f for f in files * 4 if f.suffix == ".jsonl")])):
        assert_answered(*arguments)


LAYOUT = """format = 2
mesh = "dp=1,tp=2 [1,0]"
precision = "fp32"
tolerance = 0.05
ignore = ["mask"]
[placements]
"grad.*" = "P,S0/2"
scores = ["Replicate()", "Shard(dim=0)"]
[tolerances]
"grad.w" = 0.1
[routes]
ids = "scores"
[rename]
"model." = ""
"qk" = ["q", "k"]
[rename_on."0-1"]
"stage.*." = "layers.*."
[pieces."layers.0.out"]
placements = "R,S0"
zigzag = "tp"
axes = [1, 0]
[pieces.flat]
placements = "R,S0"
flat = true
padded = true
[pieces.q]
placements = "R,R"
part = { shares = [1, 1], index = 0, axis = 0, groups = 1 }
[pieces.k]
placements = "R,R"
part = { shares = [1, 1], index = 1 }
"""


@pytest.fixture(scope="module")
def laid_out(tmp_path_factory):
    """A dump that needs every line of LAYOUT."""
    folder = tmp_path_factory.mktemp("layout")
    names = ["mask", "grad.w", "scores", "layers.0.out", "flat", "q", "k"]
    whole = {name: normal(n, (4, 4)) for n, name in enumerate(names)}
    whole["ids"] = whole["scores"].argmax(axis=1, keepdims=True)
    write_safetensors(folder / "reference.safetensors", whole)
    for at, rank in enumerate([1, 0]):
        pieces = {name: np.split(whole[name], 2)[at] for name in ("scores", "ids")}
        pieces["model.grad.w"] = whole["grad.w"][at::2]
        pieces["stage.0.out"] = whole["layers.0.out"][[at, 3 - at]].T
        pieces["flat"] = np.append(whole["flat"], np.zeros(2, "float32"))[9 * at :][:9]
        pieces["qk"] = np.concatenate([whole["q"], whole["k"]])
        write_safetensors(folder / f"rank{rank}.safetensors", pieces)
    (folder / "layout.toml").write_text(LAYOUT)
    return folder


@many
@mutations
def test_a_layout_file(laid_out, rng):
    layout = laid_out / "layout.toml"
    arguments = ("check", laid_out / "reference.safetensors", laid_out, "--layout", layout)
    assert_judged(*arguments)
    with spoiled(rng, layout, mutating.of_toml):
        assert_answered(*arguments)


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
    assert_judged("golden", "grade", *paths, "--only", kind)
    with spoiled(rng, paths[at]):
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
    with spoiled(rng, model / "config.json"):
        assert_answered("verify", model, "--mesh", "dp=1")
