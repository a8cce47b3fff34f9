"""Exercise 3. Compute relu(x @ up) @ down on the mesh tp=4.

x is (8, 16) and replicated; up is (16, 64) and down is (64, 16). A rank has room for a quarter
of each weight. The next layer wants the result as S0. Send at most 1,536 bytes.
"""

import simmesh as sm

UP = "S0"
DOWN = "S1"


def forward(x, up, down, mesh):
    y = sm.relu(x @ up) @ down
    return sm.reshard(y, mesh, "S0")
