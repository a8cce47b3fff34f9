"""A plan for the whole of DeepSeek-V3's config can be verified on a laptop."""

import json
import subprocess
import sys

from tests.support import ROOT


def test_deepseek_v3_on_64_ranks_within_30_s_of_cpu_and_2_gb():
    command = """ulimit -t 30 && ulimit -v 2000000 && OPENBLAS_NUM_THREADS=1 exec "$0" -m simmesh \
        verify golden/models/deepseek_v3_671b --shrink --mesh dp=2,ep=8,mp=2,pp=2 --json"""
    done = subprocess.run(["sh", "-c", command, sys.executable], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, done.stderr
    (scenario,) = json.loads(done.stdout)["scenarios"]
    assert [len(load["tokens"]) for load in scenario["routing"].values()] == [256, 256]
