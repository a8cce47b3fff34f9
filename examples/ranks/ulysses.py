"""Ulysses: trade a piece of the sequence for some of the heads, attend, and trade back."""

import numpy as np

import simmesh as sm

MESH = "cp=3"
draw = np.random.default_rng(0).standard_normal
X, QKV = draw((2, 9, 8)), draw((8, 6 * 12))  # 6 heads, each with 4 features of q, k and v
TOKENS, HEADS = 1, 2  # the axes of [batch, tokens, heads, features]


def trade(x, cut, join):
    pieces = sm.dist.all_to_all(sm.split(x, sm.dist.get_world_size("cp"), axis=cut), "cp")
    return sm.concatenate(pieces, axis=join)


def attention(qkv):
    q, k, v = sm.split(qkv.swapaxes(TOKENS, HEADS), 3, axis=-1)
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    causal = np.tri(scores.shape[-1], dtype=bool)
    return (sm.softmax(sm.where(causal, scores, -np.inf)) @ v).swapaxes(TOKENS, HEADS)


def step():
    x = np.split(X, sm.dist.get_world_size("cp"), TOKENS)[sm.dist.get_rank("cp")]
    qkv = sm.to_tensor(QKV, requires_grad=True)
    by_head = trade((x @ qkv).reshape(*x.shape[:2], 6, 12), cut=HEADS, join=TOKENS)
    y = trade(attention(by_head), cut=TOKENS, join=HEADS)
    own_loss = (y**2).sum() / X.size
    own_loss.backward()
    loss, grad = (sm.dist.all_reduce(term.detach(), "cp") for term in (own_loss, qkv.grad))
    return {"input": x, "qkv": QKV, "by_head": by_head, "output": y, "loss": loss, "grad.qkv": grad}


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "cp=1")[0], sm.spawn(step, MESH), MESH))
