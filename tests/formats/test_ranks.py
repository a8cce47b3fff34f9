"""Which file is whose: by rank, by position in a group, or in a checkpoint."""

import pickle
import shutil

import numpy as np
import pytest

from simmesh import ProcessMesh
from simmesh.formats import DumpError, read_ranks, read_tensors, write_safetensors
from tests.formats.samples import FORMATS, WHOLE, loaded

pytestmark = pytest.mark.one_process


def save(folder, name, **numbers):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(pickle.dumps(numbers))


def held(folder, mesh):
    """{rank: {name: number}}"""
    files = read_ranks(folder, ProcessMesh.parse(mesh)).files
    return {r: {k: t.load().tolist() for k, t in f.tensors.items()} for r, f in files.items()}


@pytest.mark.parametrize(
    "pattern",
    ["rank{}.pt", "rank_{:02}", "dump.{}.npz", "{}.npy", "step7_{}_of_11.pt", "bf16-Rank-{}.bin"],
)
def test_rank_files_as_people_name_them(tmp_path, pattern):
    for rank in range(11):
        save(tmp_path, pattern.format(rank), w=rank)
    for name in ("rank3.log", "notes.txt", ".rank1.pt.tmp"):
        (tmp_path / name).touch()
    assert list(held(tmp_path, "dp=11").items()) == [(rank, {"w": rank}) for rank in range(11)]


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        (["rank1.pt", "rank01.pt"], "both rank 1"),
        (["rank0.pt", "rank0.npz"], "both rank 0"),
        (["dp0_tp0.pt", "dp0_tp1.pt", "dp1_tp0.pt"], "cannot tell which number"),
        (["model.pt"], "no rank files"),
    ],
)
def test_ambiguous_rank_files_are_refused(tmp_path, names, complaint):
    for name in names:
        save(tmp_path, name, w=1)
    with pytest.raises(DumpError, match=complaint):
        read_ranks(tmp_path)


STRAYS = [
    *("rank0.pt.bak", "rank1.pt~", "rank1 (copy).pt", "rank0_old.pt", "._rank0.pt", ".rank2.pt"),
    *("lora_rank16.pt", "step100.pt", "model.safetensors", "backup_rank0/w.pt", "__MACOSX/1.pt"),
]
NOT_TENSORS = [
    *("rank0.png", "rank1.pt.md5", "rank0.pt:Zone.Identifier", "core.4242", "tokens_rank0.bin"),
    *("events.out.tfevents.17.host", "rank2/stdout.log", "config.json", "latest"),
]


@pytest.mark.parametrize("stray", STRAYS + NOT_TENSORS)
@pytest.mark.parametrize("pattern", ["rank{}.pt", "rank{}/step1.pt"])
def test_a_stray_file_beside_the_ranks_changes_nothing(tmp_path, pattern, stray):
    for rank in range(2):
        save(tmp_path, pattern.format(rank), w=rank)
    save(tmp_path, stray, w=9)
    if stray in NOT_TENSORS:
        (tmp_path / stray).write_text("some other program's")
    assert held(tmp_path, "dp=2") == {0: {"w": 0}, 1: {"w": 1}}


@pytest.mark.parametrize(
    "stray", ["step2.pt", "old/step1.pt", ".ipynb_checkpoints/step1.pt", "._step1.pt", "vocab.bin"]
)
def test_a_stray_file_in_one_ranks_folder_changes_nothing(tmp_path, stray):
    for rank in range(2):
        save(tmp_path, f"rank{rank}/step1.pt", w=rank)
    save(tmp_path, f"rank1/{stray}", w=9)
    (tmp_path / "rank0/vocab.bin").write_text("some other program's")
    (tmp_path / "rank0/latest.pt").symlink_to("step1.pt")
    assert held(tmp_path, "dp=2") == {0: {"w": 0}, 1: {"w": 1}}


def test_a_stray_file_of_tensors_is_listed(tmp_path):
    for name in ("rank0.pt", "rank1.pt", "rank1_new.pt"):
        save(tmp_path, name, w=1)
    assert list(read_ranks(tmp_path).files[1].skipped) == ["rank1_new.pt"]


def test_old_files_do_not_stand_in_for_a_run_that_lost_a_rank(tmp_path):
    for name in ("rank0.pt", "rank0_old.pt", "rank1_old.pt"):
        save(tmp_path, name, w=1)
    with pytest.raises(DumpError, match="both rank 0"):
        held(tmp_path, "dp=2")


@pytest.mark.parametrize("content", [b"", bytes(100), b"version https://git-lfs.github.com/spec"])
def test_a_damaged_file_in_a_folder_is_no_stray(tmp_path, content):
    save(tmp_path, "a.pt", w=1)
    (tmp_path / "b.bin").write_bytes(content)
    with pytest.raises(DumpError, match=r"b\.bin"):
        read_tensors(tmp_path)


def test_a_link_that_leads_nowhere_is_refused(tmp_path):
    (tmp_path / "rank0.pt").symlink_to("rank0.pt")
    with pytest.raises(DumpError, match=r"rank0\.pt: it is a link to nothing"):
        read_ranks(tmp_path, besides=tmp_path / "reference.pt")


def test_several_files_of_a_rank_are_read_as_one(tmp_path):
    for rank in range(2):
        save(tmp_path, f"model_world_size_2_rank_{rank}.pt", w=rank)
        save(tmp_path, f"optim_world_size_2_rank_{rank}.pt", moment=-rank)
    assert held(tmp_path, "dp=2") == {0: {"w": 0, "moment": 0}, 1: {"w": 1, "moment": -1}}


def test_files_that_hold_the_same_names_lend_theirs_on_every_rank(tmp_path):
    for name in ("rank0/layer0.pt", "rank0/layer1.pt", "rank1/layer2.pt"):
        save(tmp_path, name, w=1)
    assert held(tmp_path, "pp=2") == {0: {"layer0.w": 1, "layer1.w": 1}, 1: {"layer2.w": 1}}


def test_routes_follow_their_tensors_names(tmp_path):
    for step in "ab":
        write_safetensors(tmp_path / f"{step}.safetensors", {"i": WHOLE}, routes={"i": "s"})
    assert read_tensors(tmp_path).routes == {"a.i": "a.s", "b.i": "b.s"}


@pytest.mark.parametrize(
    ("mesh", "expected"),
    [
        ("pp=3,tp=2", [0, 10, 1, 11, 2, 12]),
        ("tp=2,pp=3", [0, 1, 2, 10, 11, 12]),
        ("ep=3,mp=2", [0, 10, 1, 11, 2, 12]),
        ("pp=3,dp=2,tp=2", [0, 10, 0, 10, 1, 11, 1, 11, 2, 12, 2, 12]),
        ("y=3,x=2", [0, 10, 1, 11, 2, 12]),
    ],
)
def test_megatrons_folders_go_to_the_ranks_in_their_positions(tmp_path, mesh, expected):
    for tp, pp in np.ndindex(2, 3):
        name = f"iter_0000010/mp_rank_{tp:02}_{pp:03}/model_optim_rng.pt"
        save(tmp_path, name, w=10 * tp + pp, rng_state=[tp])
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("10\n")
    assert list(held(tmp_path, mesh).values()) == [{"w": w} for w in expected]


@pytest.mark.parametrize(
    ("names", "mesh", "complaint"),
    [
        (["00_000", "00_001", "01_000"], "pp=2,tp=2", "of rank 3 .* is missing"),
        (["00_000", "00_001", "01_000", "01_001"], "a=2,b=2", "Name its dims"),
        (["00_000", "00_001", "01_000", "01_001"], "dp=4", "Name its dims"),
        (["00"], "tp=2", "no file is missing"),
        (["00", "01"], "pp=2,tp=2", "one pipeline stage"),
    ],
)
def test_megatrons_folders_that_do_not_fit_the_mesh(tmp_path, names, mesh, complaint):
    for name in names:
        save(tmp_path, f"mp_rank_{name}/model_optim_rng.pt", w=1)
    with pytest.raises(DumpError, match=complaint):
        held(tmp_path, mesh)


def test_deepspeed_gives_each_rank_the_model_and_its_own_partition():
    first, second = held(FORMATS / "deepspeed", "dp=2").values()
    weights = np.load(FORMATS / "deepspeed.npz")
    assert all(first[name] == second[name] == weights[name].tolist() for name in weights)
    flat = "optimizer_state_dict.single_partition_of_fp32_groups.0"
    assert first[flat] + second[flat] == [x for w in weights.values() for x in w.ravel().tolist()]
    assert not [name for name in first if "world_size" in name or "ds_config" in name]


def test_deepspeed_with_a_lost_file_is_refused(tmp_path):
    lost = shutil.ignore_patterns("zero_pp_rank_0*")
    with pytest.raises(DumpError, match=r"optim_states of rank 0 .* is missing"):
        held(shutil.copytree(FORMATS / "deepspeed", tmp_path / "a", ignore=lost), "dp=2")


def test_a_trainers_folder_is_one_copy_without_its_generators(tmp_path):
    save(tmp_path, "checkpoint-5/pytorch_model.bin", w=1)
    for rank in range(2):
        save(tmp_path, f"checkpoint-5/rng_state_{rank}.pth", cpu=rank)
    (tmp_path / "checkpoint-5/trainer_state.json").write_text("{}")
    assert held(tmp_path / "checkpoint-5", "dp=2") == {0: {"w": 1}}
    with pytest.raises(DumpError, match=r"holds checkpoints, not ranks.*checkpoint-5"):
        held(tmp_path, "dp=2")


def test_accelerates_state_is_one_copy(tmp_path):
    for name in ("pytorch_model.bin", "random_states_0.pkl", "random_states_1.pkl"):
        save(tmp_path, name, w=1)
    assert held(tmp_path, "dp=2") == {0: {"w": 1}}


def test_a_model_among_the_ranks_is_not_compared_with_itself(tmp_path):
    for name in ("pytorch_model.bin", "0.pt", "1.pt"):
        save(tmp_path, name, w=1)
    (tmp_path / "config.json").write_text("{}")
    assert list(read_ranks(tmp_path, besides=tmp_path / "pytorch_model.bin").files) == [0, 1]


@pytest.mark.parametrize(
    "copy",
    ["pytorch_model.bin", "checkpoint-5/a.pt", "original/a.pth", "global_step5/a.pt"],
)
def test_a_model_is_read_once_whatever_copies_lie_beside_it(tmp_path, copy):
    save(tmp_path, copy, w=1)
    save(tmp_path, "mine/grads.pt", g=1)
    write_safetensors(tmp_path / "model.safetensors", {"w": WHOLE})
    (tmp_path / "config.json").write_text("{}")
    assert held(tmp_path, "dp=2") == {0: {"g": 1, "w": WHOLE.tolist()}}
    assert list(read_tensors(tmp_path).skipped) == [copy.partition("/")[0]]


def test_a_model_that_lost_a_file_is_refused(tmp_path):
    write_safetensors(tmp_path / "model-00001-of-00002.safetensors", {"w": WHOLE})
    (tmp_path / "model.safetensors.index.json").write_text("{}")
    with pytest.raises(DumpError, match=r"model-00002-of-00002\.safetensors is missing"):
        read_tensors(tmp_path)


def test_files_that_an_older_save_left_in_a_checkpoint_change_nothing(tmp_path):
    folder = shutil.copytree(FORMATS / "dcp_safetensors", tmp_path / "dcp")
    shutil.copy(folder / "__1_0.distcp", folder / "__7_0.distcp")
    assert held(folder, "dp=2") == held(FORMATS / "dcp_safetensors", "dp=2")


GRID = np.arange(24).reshape(4, 6)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("dcp_safetensors", "dcp_variants.npz"),
        ("dcp_no_collectives", "dcp_variants.npz"),
        ("dcp_hf_shards", "dcp_variants.npz"),
        ("megatron", "megatron.npz"),
        ("paddle_auto", {"model.rows": GRID, "model.copy": GRID[0]}),
        ("paddle_flex", {"columns": GRID, "flat": GRID, "copy": GRID}),
    ],
)
def test_a_checkpoint_is_put_together(folder, expected):
    expected = dict(np.load(FORMATS / expected)) if isinstance(expected, str) else expected
    found, ranks = loaded(FORMATS / folder), read_ranks(FORMATS / folder, ProcessMesh.parse("x=2"))
    assert ranks.whole and ranks.files[0].tensors.keys() == found.keys()
    for name, array in expected.items():
        assert found[name].tolist() == array.tolist()


def test_tensors_in_a_tuple_of_a_checkpoint_are_found():
    found = loaded(FORMATS / "dcp_no_collectives")
    assert (found["pair.0"].tolist(), found["pair.1"].tolist()) == ([1, 1], [0])


def test_a_checkpoint_whose_copies_differ_is_read_rank_by_rank():
    first, second = held(FORMATS / "dcp_copies_differ", "dp=2").values()
    assert np.array_equal(np.subtract(second["w"], first["w"]), np.ones((4, 3)))
    assert "different copies" in read_tensors(FORMATS / "dcp_copies_differ").skipped["w"]


@pytest.mark.parametrize(
    ("folder", "lost"),
    [
        ("dcp_no_collectives", "__1*"),
        ("dcp_hf_shards", "shard-00001*"),
        ("dcp_hf_shards", "shard-00002*"),
        ("paddle_flex", "1_0*"),
    ],
)
def test_a_checkpoint_that_lost_a_rank_is_refused(tmp_path, folder, lost):
    shutil.copytree(FORMATS / folder, tmp_path / folder, ignore=shutil.ignore_patterns(lost))
    with pytest.raises(DumpError, match="missing"):
        held(tmp_path / folder, "dp=2")


def test_dtensors_bring_their_ranks_and_their_whole_norm():
    first, second = (file.tensors for file in read_ranks(FORMATS / "dtensors").files.values())
    assert "stage" not in first and second["stage"].claim.ranks == (1,)
    assert first["backwards"].claim.ranks == (1, 0)
    assert first["norm"].claim.placements == ("R",)
    assert first["norm"].load() == second["norm"].load() == pytest.approx(np.linalg.norm(range(12)))
