"""Exercise 2. Scores of shape [sequence, heads] = [16, 8] arrive as S0 on the mesh sp=4.

Return their softmax along the sequence, as S0 again. A softmax needs its whole axis on one rank,
so data has to move. The code below is right, but sends 1,536 bytes. Do it in 768.
"""

import simmesh as sm


def softmax_over_sequence(scores, mesh):
    whole = sm.reshard(scores, mesh, "R")
    return sm.reshard(sm.softmax(whole, axis=0), mesh, "S0")
