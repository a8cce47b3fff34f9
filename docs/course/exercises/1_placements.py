"""Exercise 1. Place three tensors on the mesh dp=2,tp=3.

BATCH  (6, 12)   Each dp position has its own rows, and each tp position its own columns.
SCALE  (12,)     A rank has the entries for its own columns of the batch, and no others.
QKV    (6, 36)   Three (6, 12) tensors side by side. A rank has the same part of each of the
                 three that it has of the batch.

Then `batch * scale + q * k + v` must send no bytes at all.
"""

BATCH = "R,R"
SCALE = "R,R"
QKV = "R,R"
