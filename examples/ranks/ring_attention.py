"""Causal ring attention. Queries stay where they are, and keys and values go round the ring."""

import numpy as np

import simmesh as sm

MESH = "cp=3"
draw = np.random.default_rng(0).standard_normal
X, QKV = draw((12, 4)), draw((4, 12))


def tokens_of(rank, size):
    """Zigzag: an early chunk and its mirror image, so that every rank has as much to do."""
    chunks = np.split(np.arange(len(X)), 2 * size)
    return np.concatenate([chunks[rank], chunks[-1 - rank]])


def attention(q, kv):
    rank, size = sm.dist.get_rank("cp"), sm.dist.get_world_size("cp")
    top, total, y = -np.inf, 0.0, 0.0
    for hop in range(size):
        if hop:
            kv = sm.dist.shift(kv, "cp")
        k, v = sm.split(kv, 2, axis=1)
        visible = tokens_of(rank, size)[:, None] >= tokens_of((rank - hop) % size, size)
        scores = sm.where(visible, q @ k.T / np.sqrt(q.shape[1]), -np.inf)
        # An online softmax: the sums so far are rescaled whenever a larger score turns up.
        before, top = top, np.maximum(top, scores.numpy().max(1, keepdims=True))
        rescale, weights = np.exp(before - top), sm.exp(scores - top)
        total = total * rescale + weights.sum(1, keepdims=True)
        y = y * rescale + weights @ v
    return y / total


def step():
    x = X[tokens_of(sm.dist.get_rank("cp"), sm.dist.get_world_size("cp"))]
    qkv = sm.to_tensor(QKV, requires_grad=True)
    projected = x @ qkv
    y = attention(projected[:, :4], projected[:, 4:])
    own_loss = (y**2).sum() / len(X)
    own_loss.backward()
    loss, grad = (sm.dist.all_reduce(term.detach(), "cp") for term in (own_loss, qkv.grad))
    given = {"input": x, "qkv": QKV}
    return given | {"projected": projected, "output": y, "loss": loss, "grad.qkv": grad}


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "cp=1")[0], sm.spawn(step, MESH), MESH))
