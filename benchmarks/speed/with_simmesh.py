import simmesh as sm
from benchmarks.speed import jobs


def _model(inner, ranks):
    mesh = sm.ProcessMesh(range(ranks), ["mp"])
    x, up, down = jobs.mlp_inputs(inner)
    x = sm.shard_tensor(x, mesh, "R")
    up, down = sm.shard_tensor(up, mesh, "S1", True), sm.shard_tensor(down, mesh, "S0", True)

    def backward():
        loss = (sm.reshard(sm.relu(x @ up) @ down, mesh, "R") ** 2).mean()
        loss.backward()
        return loss

    return backward, up, down


def verdict():
    backward, up, down = _model(256, 4)
    found = [backward().numpy(), up.grad.numpy(), down.grad.numpy()]
    jobs.require_close(found, jobs.mlp_gradients(*jobs.mlp_inputs(256)))


def reshards(even):
    mesh = sm.ProcessMesh([[0, 1], [2, 3]])

    def placements(axes):
        return [sm.Replicate() if axis is None else sm.Shard(axis) for axis in axes]

    def round_trip(array, source, target):
        tensor = sm.shard_tensor(array, mesh, placements(source))
        return sm.reshard(tensor, mesh, placements(target)).numpy()

    return jobs.cases_a_second(round_trip, 3000, even)


def step(ranks):
    backward, up, down = _model(1024, ranks)
    optimizer = sm.optim.SGD(jobs.RATE, [up, down])

    def train():
        backward()
        optimizer.step()
        optimizer.clear_grad()

    return jobs.step_milliseconds(train, lambda: (up.numpy(), down.numpy()))
