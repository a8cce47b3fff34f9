"""A top-1 mixture of experts by hand: sort the tokens, send them out, and bring them home."""

import numpy as np

import simmesh as sm

MESH = "ep=3"
draw = np.random.default_rng(0).standard_normal
X, GATE, EXPERTS = draw((18, 4)), draw((4, 6)), draw((6, 4, 4))


def own(array):
    return np.split(array, sm.dist.get_world_size("ep"))[sm.dist.get_rank("ep")]


def pieces(rows, counts):
    return [
        rows[stop - count : stop] for stop, count in zip(np.cumsum(counts), counts, strict=True)
    ]


def mixture(x, gate, experts):
    scores = sm.softmax(x @ gate)
    chosen = scores.numpy().argmax(1)
    order = np.argsort(chosen, kind="stable")
    host, expert = np.divmod(chosen[order], len(experts))
    counts = np.bincount(host, minlength=sm.dist.get_world_size("ep"))

    arrived = sm.dist.all_to_all(pieces(x[order], counts), "ep")
    wanted = np.concatenate(sm.dist.all_to_all(pieces(expert, counts), "ep"))
    # A rank with no rows goes through all of this too, or it would miss the backward all-to-alls.
    outputs = sm.tanh(sm.concatenate(arrived)[:, None] @ experts[wanted])[:, 0]
    returned = sm.dist.all_to_all(pieces(outputs, list(map(len, arrived))), "ep")

    return sm.concatenate(returned)[np.argsort(order)] * scores.max(1, keepdims=True)


def step():
    given = {"input": own(X), "gate": GATE, "experts": own(EXPERTS)}
    x, gate, experts = (sm.to_tensor(array, requires_grad=True) for array in given.values())
    y = mixture(x, gate, experts)
    own_loss = (y**2).sum() / len(X)
    own_loss.backward()
    # The gate is a copy, so its gradient is summed. An expert's already has every rank's tokens.
    loss, gate.grad = (sm.dist.all_reduce(term.detach(), "ep") for term in (own_loss, gate.grad))
    grads = {"grad.experts": experts.grad, "grad.gate": gate.grad, "grad.input": x.grad}
    return given | {"output": y, "loss": loss} | grads


if __name__ == "__main__":
    print(sm.check(sm.spawn(step, "ep=1")[0], sm.spawn(step, MESH), MESH))
