"""What real `torch.save` calls put beside plain tensors."""

import numpy as np
import torch

from simmesh.formats import read_tensors


def test_a_routers_topk_and_the_version_of_torch(tmp_path):
    scores = torch.tensor([[0.5, 2.0, 1.0]])
    saved = {"top": scores.topk(2), "best": scores.max(1), "version": torch.__version__}
    torch.save(saved, tmp_path / "rank0.pt")
    found = {name: t.load() for name, t in read_tensors(tmp_path / "rank0.pt").tensors.items()}
    np.testing.assert_equal(
        found, {"top.0": [[2, 1]], "top.1": [[1, 2]], "best.0": [2], "best.1": [1]}
    )
