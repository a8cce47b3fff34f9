import pickle

import numpy as np

import simmesh as sm
from tests.stacks import gloo_program
from tests.stacks.launch import torch_ranks


def test_a_rank_program_gives_the_same_values_over_gloo(tmp_path):
    torch_ranks(gloo_program.__file__, 4, tmp_path)
    for rank, seen in sm.spawn(lambda: gloo_program.program(sm.dist), gloo_program.MESH).items():
        real = pickle.loads((tmp_path / f"{rank}.pickle").read_bytes())
        assert len(real) > 40
        for ours, theirs in zip(seen, real, strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)
