"""The floor: a loop over ranks, with no autograd, placement checks or collectives."""

import numpy as np

from benchmarks.speed import jobs


def _gradients(x, ups, downs):
    hidden = [np.maximum(x @ up, 0) for up in ups]
    y = sum(h @ down for h, down in zip(hidden, downs, strict=True))
    dy = 2 * y / y.size
    d_ups = [x.T @ (dy @ down.T * (h > 0)) for h, down in zip(hidden, downs, strict=True)]
    return (y * y).mean(), d_ups, [h.T @ dy for h in hidden]


def _pieces(inner, ranks):
    x, up, down = jobs.mlp_inputs(inner)
    return x, [piece.copy() for piece in np.split(up, ranks, 1)], np.split(down, ranks)


def verdict():
    loss, d_ups, d_downs = _gradients(*_pieces(256, 4))
    expected = jobs.mlp_gradients(*jobs.mlp_inputs(256))
    jobs.require_close([loss, np.hstack(d_ups), np.vstack(d_downs)], expected)


def reshards(even):
    def distribute(array, axes):
        if not axes:
            return array.copy()
        halves = (
            [array] * 2
            if axes[0] is None
            else np.split(array, [-(-array.shape[axes[0]] // 2)], axes[0])
        )
        return [distribute(half, axes[1:]) for half in halves]

    def gather(blocks, axes):
        if not axes:
            return blocks
        halves = [gather(half, axes[1:]) for half in blocks]
        return halves[0] if axes[0] is None else np.concatenate(halves, axes[0])

    def round_trip(array, source, target):
        return gather(distribute(gather(distribute(array, source), source), target), target)

    return jobs.cases_a_second(round_trip, 3000, even)


def step(ranks):
    x, ups, downs = _pieces(1024, ranks)

    def train():
        _, d_ups, d_downs = _gradients(x, ups, downs)
        for weights, gradients in ((ups, d_ups), (downs, d_downs)):
            weights[:] = [w - jobs.RATE * g for w, g in zip(weights, gradients, strict=True)]

    return jobs.step_milliseconds(train, lambda: (np.hstack(ups), np.vstack(downs)))
