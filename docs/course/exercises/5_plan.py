"""Exercise 5. Write the plan for `given.Block` on the mesh mp=4. It computes

    x = embed(x)
    x = x + mlp(norm(x))        # mlp(x) is mlp.down(silu(gate) * up), where
    y = head(x)                 # gate and up are the two halves of mlp.gate_up(x)

on inputs of shape [batch, sequence, features]. A rank may hold a quarter of each weight of the
mlp, and the norm must see a quarter of the sequence. A training step may send 38,000 bytes.
"""

import simmesh as sm

PLAN = {
    "mlp.gate_up": sm.ColWiseParallel(),
    "mlp.down": sm.RowWiseParallel(),
}
