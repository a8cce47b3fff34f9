"""The same MLP with a planted bug, which `simmesh verify examples/missing_all_reduce.py` finds."""

import megatron_mlp

import simmesh as sm

MESH = megatron_mlp.MESH


class ForgetfulMLP(megatron_mlp.ParallelMLP):
    def forward(self, x):
        def on_each_rank(x, up, down):
            return sm.silu(x @ up) @ down

        # The bug: the result is claimed to be R over mp, so it is never summed.
        return sm.local_map(on_each_rank, "S0,R", ["S0,R", "R,S1", "R,S0"])(x, self.up, self.down)


def build(mesh):
    return megatron_mlp.build(mesh, ForgetfulMLP)
