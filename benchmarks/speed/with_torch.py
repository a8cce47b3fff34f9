"""PyTorch's DTensor under LocalTensorMode, which holds every rank in one process."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from benchmarks.speed import jobs


@contextlib.contextmanager
def _mesh(*shape):
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=math.prod(shape))
    mesh = init_device_mesh("cpu", shape)  # inside the mode this takes minutes
    with LocalTensorMode(math.prod(shape)):
        yield mesh


def _whole(tensor):
    whole = tensor.full_tensor().detach()
    return (whole.reconcile() if isinstance(whole, LocalTensor) else whole).numpy()


def _model(inner, mesh):
    arrays = zip(jobs.mlp_inputs(inner), [Replicate(), Shard(1), Shard(0)], strict=True)
    x, up, down = (distribute_tensor(torch.from_numpy(a), mesh, [p]) for a, p in arrays)
    up.requires_grad = down.requires_grad = True

    def backward():
        loss = ((torch.relu(x @ up) @ down).redistribute(mesh, [Replicate()]) ** 2).mean()
        loss.backward()
        return loss

    return backward, up, down


def verdict():
    with _mesh(4) as mesh:
        backward, up, down = _model(256, mesh)
        found = [_whole(tensor) for tensor in (backward(), up.grad, down.grad)]
    jobs.require_close(found, jobs.mlp_gradients(*jobs.mlp_inputs(256)))


def reshards(even):
    def placements(axes):
        return [Replicate() if axis is None else Shard(axis) for axis in axes]

    def round_trip(array, source, target):
        tensor = distribute_tensor(torch.from_numpy(array), mesh, placements(source))
        return _whole(tensor.redistribute(mesh, placements(target)))

    with _mesh(2, 2) as mesh:
        return jobs.cases_a_second(round_trip, 300, even)


def step(ranks):
    with _mesh(ranks) as mesh:
        backward, *weights = _model(1024, mesh)

        def train():
            backward()
            with torch.no_grad():
                for weight in weights:
                    weight -= jobs.RATE * weight.grad
                    weight.grad = None

        return jobs.step_milliseconds(train, lambda: map(_whole, weights))
