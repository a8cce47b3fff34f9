"""Tensor parallelism inside the mlp, and sequence parallelism around it."""

import simmesh as sm

PLAN = {
    "embed": sm.SequenceParallelBegin(need_transpose=False),
    "mlp": sm.SequenceParallelDisable(need_transpose=False),
    "mlp.gate_up": sm.ColWiseParallel(split_factor=2),  # a rank's gate meets its own up
    "mlp.down": sm.RowWiseParallel(),
    "head": sm.SequenceParallelEnd(need_transpose=False),
}
