"""The models that exercises 5 and 10 are about. There is nothing to change here."""

import simmesh as sm


class GatedMLP(sm.nn.Layer):
    def __init__(self, width, hidden):
        self.gate_up = sm.nn.Linear(width, 2 * hidden, bias=False)
        self.down = sm.nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        gate, up = sm.split(self.gate_up(x), 2, axis=-1)
        return self.down(sm.silu(gate) * up)


class Block(sm.nn.Layer):
    def __init__(self, width=16):
        self.embed = sm.nn.Linear(width, width)
        self.norm = sm.nn.RMSNorm(width)
        self.mlp = GatedMLP(width, 4 * width)
        self.head = sm.nn.Linear(width, width)

    def forward(self, x):
        x = self.embed(x)
        return self.head(x + self.mlp(self.norm(x)))


def reference_step(x, weights, record):
    """One training step on one device. Its gradients come from autograd."""
    leaves = {name: sm.to_tensor(value, requires_grad=True) for name, value in weights.items()}
    projected = (x * leaves["scale"]) @ leaves["gate_up"]
    gate, up = sm.split(projected, 2, axis=1)
    y = (sm.tanh(gate) * up) @ leaves["down"]
    loss = (y**2).sum() / len(x)
    loss.backward()
    grads = {f"grad.{name}": leaves[name].grad for name in ("down", "gate_up", "scale")}
    for name, tensor in {"projected": projected, "y": y, "loss": loss, **grads}.items():
        record(name, tensor.numpy())
