"""Work everything out for the whole sequence, and cut it last."""

import numpy as np

from simmesh import dist

IGNORE = -100


def share(ids):
    rank, size = dist.get_rank("cp"), dist.get_world_size("cp")
    chunks = np.split(np.arange(len(ids)), 2 * size)
    positions = np.concatenate([chunks[rank], chunks[-1 - rank]])
    return ids[positions], positions, np.append(ids[1:], IGNORE)[positions]


def mean_loss(losses, labels):
    # One rank has a label fewer than the others, so a mean of the ranks' means would be off.
    counted = losses[labels != IGNORE]
    total, count = dist.all_reduce(np.array([counted.sum(), len(counted)]), "cp")
    return total / count
