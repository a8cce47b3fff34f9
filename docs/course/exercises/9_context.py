"""Exercise 9. Both functions run on each rank of the mesh cp=3. They are right on one rank only.

`share` is given a whole sequence of 12 token ids. It returns this rank's inputs, their positions
(for rotary embeddings and the mask), and their labels. A label is the next token's id, or IGNORE
if there is none. Every rank must have the same work in causal attention.

`mean_loss` is given a loss for each of this rank's tokens. It returns the mean over all the tokens
of the sequence that have a label, and may send 64 bytes.
"""

import numpy as np

from simmesh import dist

IGNORE = -100


def share(ids):
    inputs = np.split(ids, dist.get_world_size("cp"))[dist.get_rank("cp")]
    return inputs, np.arange(len(inputs)), np.append(inputs[1:], IGNORE)


def mean_loss(losses, labels):
    return dist.all_reduce(losses[labels != IGNORE].mean(), "cp", "avg")
