"""One step of a residual MLP in JAX, on one device and on dp=2,sp=3,tp=5, right and wrong."""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

from simmesh.capture.recorder import Recorder

LAYERS, WIDTH, INNER = 6, 24, 60
TOKENS = Spec("dp", "sp")
# The weights' inner axis is cut by tp first and by dp second, as in FSDP with tensor parallelism.
SPECS = {"up": Spec(None, ("tp", "dp")), "down": Spec(("tp", "dp")), "bias": Spec()}


def mlp(x, layer):
    return jax.nn.gelu(x @ layer["up"]) @ layer["down"] + layer["bias"]


def sharded_mlp(mesh, bug):
    def local(x, layer):
        term = jax.nn.gelu(x @ layer["up"]) @ layer["down"]
        if bug == "bias":
            return jax.lax.psum(term + layer["bias"], "tp")
        return jax.lax.psum(term, "tp") + layer["bias"]

    specs = {"up": Spec(None, "tp"), "down": Spec("tp"), "bias": Spec()}
    return jax.shard_map(local, mesh=mesh, in_specs=(TOKENS, specs), out_specs=TOKENS)


def record(path, block, layers, x):
    def forward(layers):
        outputs, h = [], x
        for layer in layers:
            outputs.append(block(h, layer))
            h = h + outputs[-1]
        return jnp.mean(h.astype(jnp.float32) ** 2), outputs

    (loss, outputs), gradients = jax.jit(jax.value_and_grad(forward, has_aux=True))(layers)
    recorder = Recorder()
    recorder.add("layers", layers)
    recorder.save(path, out=outputs, loss=loss, grad=gradients)


def main(root):
    random = np.random.default_rng(0)
    mesh = Mesh(np.reshape(jax.devices(), (2, 3, 5)), ("dp", "sp", "tp"))
    shapes = {"up": (WIDTH, INNER), "down": (INNER, WIDTH), "bias": (WIDTH,)}

    def draw(shape, scale):
        return jnp.asarray(random.normal(0, scale, shape), jnp.bfloat16)

    layers = [{k: draw(s, s[0] ** -0.5) for k, s in shapes.items()} for _ in range(LAYERS)]
    x = draw((4, 9, WIDTH), 1)
    placed = [
        {k: jax.device_put(w, NamedSharding(mesh, SPECS[k])) for k, w in layer.items()}
        for layer in layers
    ]
    tokens = jax.device_put(x, NamedSharding(mesh, TOKENS))
    for bug in ("none", "bias"):
        record(root / bug / "reference.safetensors", mlp, layers, x)
        record(root / bug / "ranks/rank{rank}.safetensors", sharded_mlp(mesh, bug), placed, tokens)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
