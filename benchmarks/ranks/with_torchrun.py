"""examples/ranks/tensor_parallel.py on PyTorch. Rank 0 compares it with one rank."""

import numpy as np
import torch
import torch.distributed as dist

draw = np.random.default_rng(0).standard_normal
X, UP, DOWN, BIAS = draw((6, 8)), draw((8, 32)), draw((32, 8)), draw(8)
SPLIT_AXIS = {"hidden": 1, "grad.up": 1, "grad.down": 0}


def all_reduce(x):
    dist.all_reduce(x := x.clone())
    return x


class CopyToRanks(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: all_reduce(grad))


class SumOverRanks(torch.autograd.Function):
    forward = staticmethod(lambda ctx, term: all_reduce(term))
    backward = staticmethod(lambda ctx, grad: grad)


def step(rank, size):
    given = {"input": X, "up": np.hsplit(UP, size)[rank], "down": np.split(DOWN, size)[rank]}
    leaves = {n: torch.tensor(a, requires_grad=True) for n, a in (given | {"bias": BIAS}).items()}
    x, up, down, bias = leaves.values()
    f, g = (CopyToRanks.apply, SumOverRanks.apply) if size > 1 else (torch.clone, torch.clone)
    hidden = torch.nn.functional.silu(f(x) @ up)
    y = g(hidden @ down) + bias
    loss = (y**2).mean()
    loss.backward()
    grads = {f"grad.{name}": leaf.grad for name, leaf in leaves.items()}
    return {"hidden": hidden.detach(), "output": y.detach(), "loss": loss.detach()} | grads


dist.init_process_group("gloo")
results = [None] * dist.get_world_size()
dist.all_gather_object(results, step(dist.get_rank(), len(results)))
if dist.get_rank() == 0:
    for name, right in step(0, 1).items():
        found = [result[name] for result in results]
        for whole in [torch.cat(found, SPLIT_AXIS[name])] if name in SPLIT_AXIS else found:
            torch.testing.assert_close(whole, right)
    print("the tensors match")
dist.destroy_process_group()
