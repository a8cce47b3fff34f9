"""Heads are independent. So trade a piece of the sequence for a share of the heads, and back."""

import simmesh as sm


def softmax_over_sequence(scores, mesh):
    by_head = sm.reshard(scores, mesh, "S1")
    return sm.reshard(sm.softmax(by_head, axis=0), mesh, "S0")
