"""Train the demo nets of paddle_train.json in Paddle, in one process, and write the file anew."""

import json
import sys
from pathlib import Path

import numpy as np
import paddle


def forward(weights, x):
    experts = [weights[name] for name in sorted(weights) if name.startswith("expert")]
    parts = paddle.split(x @ weights["gate"], len(experts))
    y = paddle.concat([part @ expert for part, expert in zip(parts, experts, strict=True)])
    return (
        y + x @ weights["shared_gate"] @ weights["shared_expert"] if "shared_gate" in weights else y
    )


def optimizer_for(settings, parameters):
    clip = settings["clip_norm"] and paddle.nn.ClipGradByGlobalNorm(settings["clip_norm"])
    options = {key: settings[key] for key in settings.keys() - {"type", "lr", "clip_norm"}}
    kind = getattr(paddle.optimizer, settings["type"])
    return kind(settings["lr"], parameters=parameters, grad_clip=clip, **options)


def train(model, settings, dtype):
    weights = {}
    for name, values in model["initial_weights"].items():
        weights[name] = paddle.create_parameter(np.shape(values), dtype)
        weights[name].set_value(np.array(values, dtype))
    optimizer, losses, norms = optimizer_for(settings, list(weights.values())), [], []
    for batch in model["batches"]:
        x, label = (paddle.to_tensor(batch[key], dtype) for key in ("x", "label"))
        loss = paddle.nn.functional.mse_loss(forward(weights, x), label)
        loss.backward()
        squares = [np.square(w.grad.numpy(), dtype="float64").sum() for w in weights.values()]
        losses.append(loss.item())
        norms.append(float(np.sqrt(sum(squares))))
        optimizer.step()
        optimizer.clear_grad()
    return np.array(losses), norms, {name: weight.numpy() for name, weight in weights.items()}


def main(path):
    data = json.loads(Path(__file__).with_name("paddle_train.json").read_text())
    data["paddle"] = paddle.__version__
    for model in data["models"].values():
        for run in model["runs"].values():
            losses, norms, weights = train(model, run["optimizer"], "float32")
            exact_losses, _, exact = train(model, run["optimizer"], "float64")
            run["losses"], run["grad_norms"] = losses.tolist(), norms
            run["gap_to_float64_rebuild"] = {
                "loss_rel": float(np.abs(losses / exact_losses - 1).max()),
                "weight_abs": max(
                    float(np.abs(weights[name] - exact[name]).max()) for name in exact
                ),
            }
            # By way of text, for the shortest decimals that give the same float32.
            run["final_weights"] = {
                n: w.astype(str).astype(float).tolist() for n, w in weights.items()
            }
    Path(path).write_text(json.dumps(data, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
