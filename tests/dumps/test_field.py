"""Dumps of third-party stacks, with no layout but their mesh, get their labelled verdicts."""

from fnmatch import fnmatchcase
from functools import cache

import pytest

from tests.dumps.folders import GOLDEN, check_folder, expected_of

pytestmark = pytest.mark.one_process
FIELD = GOLDEN / "field"
CASES = sorted(path.parent.name for path in FIELD.glob("*/expected.json"))


@cache
def report_on(case):
    return check_folder(FIELD / case)


def test_all_the_cases_are_here():
    assert len(CASES) == 43


@pytest.mark.parametrize("case", CASES)
def test_verdict(case):
    report, expected = report_on(case), expected_of(FIELD / case)
    assert report.ok == expected["ok"], report
    if not expected["ok"]:
        assert any(fnmatchcase(report.first.name, glob) for glob in expected["first"]), report
        assert report.first.cause in (expected["causes"] or [report.first.cause])


@pytest.mark.parametrize(
    ("case", "note"),
    [
        ("cp_zigzag", "with the tokens in zigzag order over cp"),
        ("ddp_accum", "in micro-batches"),
        ("ddp_plain", "out.loss: a term or a statistic of each rank's own"),
        ("ds_moe", "under another name"),
        ("fsdp1_orig_leaves", "in flat shards"),
        ("hf_qwen3moe_fsdp_ep", "with the rows or columns in another order"),
        ("kv_head_copies_fixed", "in 2 shards, each repeated on 2 ranks"),
        ("mc_vs_hf", "sequence-first"),
        ("mc_vs_hf", "fused with other values"),
    ],
)
def test_the_report_says_what_it_found(case, note):
    assert any(note in line for line in report_on(case).notes), report_on(case).notes


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("cp_token_shift", "the last token of each cp shard but the last"),
        ("token_gather_backward", "forward pass is right, and every gradient upstream of moe is"),
        ("ddp_accum_bug_nodivide", "2 times the reference"),
        ("gathered_vocab_loss", "by log(3), and 3 is the size of tp"),
        ("optimizer_state_offsets", "8 elements"),
        ("selection_bias_dtype", "in float32 and the ranks in bfloat16"),
    ],
)
def test_a_mismatch_says_where_it_sits(case, words):
    assert words in report_on(case).first.message


def test_a_twin_settles_what_is_undecided():
    case = FIELD / "smol_tp3_bf16"
    assert report_on(case.name).undecided
    settled = check_folder(case, twin=case / "twin.safetensors")
    assert settled.ok and not settled.undecided
