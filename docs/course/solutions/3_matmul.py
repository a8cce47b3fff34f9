"""Columns first, then rows: no Partial meets the relu, and only the narrow result is reduced."""

import simmesh as sm

UP = "S1"
DOWN = "S0"


def forward(x, up, down, mesh):
    y = sm.relu(x @ up) @ down
    return sm.reshard(y, mesh, "S0")  # P -> S0 is a reduce-scatter: half of an all-reduce
