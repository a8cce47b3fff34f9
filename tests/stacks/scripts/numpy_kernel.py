"""A row-parallel layer whose product is a float32 kernel of its own, out of PyTorch's sight."""

import torch
import torch.distributed as dist
from toy import BUG, RANK, WORLD, start


def product(a, b):
    a, b = (each.detach().numpy().astype("float32") for each in (a, b))
    return torch.from_numpy(a @ b)


class RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        y = product(x, weight)
        if BUG != "unreduced":
            dist.all_reduce(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return None, product(ctx.saved_tensors[0].T, gradient)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16, 10).chunk(WORLD)[RANK].clone())

    def forward(self, x):
        return RowParallel.apply(x.chunk(WORLD, 1)[RANK], self.weight)


start()
model = Layer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.randn(12, 16)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
