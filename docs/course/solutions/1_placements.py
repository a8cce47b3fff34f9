"""The first entry is for dp, and the second for tp. The digit is an axis of the tensor."""

BATCH = "S0,S1"
SCALE = "R,S0"  # the batch's columns are this tensor's axis 0
QKV = "S0,S1/3"  # with a plain S1, one rank would hold all of q and another all of k
