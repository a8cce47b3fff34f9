"""The cases of the kind "gate": the routing of DeepSeek-V3 and its kin, from given logits."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from simmesh import moe
from simmesh.conformance.encoding import Case, Json, sixteenths
from simmesh.formats.stored import Array
from simmesh.tensor.placing import to_tensor

_SETTINGS = ("score", "top_k", "n_group", "topk_group", "group_best", "renormalize", "scale")
_CASES = [  # (sequences, tokens, experts), whether there is a bias, and the settings
    ((2, 6, 16), True, ("sigmoid", 4, 4, 2, 2, True, 2.5)),  # DeepSeek-V3
    ((3, 4, 8), True, ("sigmoid", 2, 1, 1, 2, True, 1.0)),  # GLM-4-MoE
    ((1, 9, 12), True, ("sigmoid", 3, 3, 1, 3, False, 1.5)),  # Megatron's groups
    ((2, 5, 8), False, ("softmax", 2, 4, 2, 1, False, 16.0)),  # DeepSeek-V2
    ((2, 5, 6), True, ("softmax", 2, 1, 1, 2, True, 1.0)),  # ERNIE-4.5
]
_MARGIN = 1 / 32  # between what is chosen and what is not, so that not even bf16 can flip a route


def gate_cases(random: Generator) -> Iterator[Case]:
    for shape, biased, settings in _CASES:
        given: Json = dict(zip(_SETTINGS, settings, strict=True))
        tokens, experts = shape[0] * shape[1], shape[2]
        given |= {"bias": sixteenths(random, (experts,)) / 4 * biased, "bias_update_rate": 1 / 16}
        candidates = 3 * sixteenths(random, (200 * tokens, experts))
        clearest = np.argsort(_margins(candidates, given) < _MARGIN, stable=True)[:tokens]
        given |= {"logits": candidates[clearest].reshape(shape), "dw": sixteenths(random, shape)}
        yield given, _run_gate(given)


def _margins(logits: Array, given: Json) -> Array:
    """For each token, the least gap at any of its three choices."""
    powers, size = np.exp(logits), logits.shape[1] // given["n_group"]
    scores = powers / (1 + powers if given["score"] == "sigmoid" else powers.sum(1, keepdims=True))
    biased = scores + given["bias"]
    groups = np.sort(biased.reshape(len(logits), -1, size))[..., -given["group_best"] :].sum(-1)
    kept = groups >= np.sort(groups)[:, [-given["topk_group"]]]
    allowed = np.where(kept.repeat(size, axis=1), biased, -np.inf)

    def gap(values: Array, k: int) -> Array:
        ordered = np.sort(np.pad(values, [(0, 0), (1, 0)], constant_values=-np.inf))
        return np.asarray(ordered[:, -k] - ordered[:, -k - 1])

    k = given["top_k"]
    return np.asarray(
        np.min([gap(groups, given["topk_group"]), gap(allowed, k), gap(scores, k)], 0)
    )


def _run_gate(given: Json) -> Json:
    """In float64, so that the answer serves a stack of any precision."""
    experts = len(given["bias"])
    same_names = ("n_group", "topk_group", "group_best", "scale", "bias_update_rate")
    gate = moe.TopKGate(
        experts,
        experts,
        topk=given["top_k"],
        score="sigmoid" if given["score"] == "sigmoid" else "softmax_topk",
        renormalize="before_drop" if given["renormalize"] else None,
        selection_bias=True,
        balance_loss="sequence",
        z_loss=True,
        dtype="float64",
        **{name: given[name] for name in same_names},
    )
    gate.set_state_dict({"gate.weight": np.eye(experts), "selection_bias": given["bias"]})
    logits = to_tensor(given["logits"], "float64", requires_grad=True)
    weights, chosen = gate(logits)
    dense = (weights[..., None] * (chosen[..., None] == np.arange(experts))).sum(-2)
    balance_loss, z_loss = gate.get_loss(), gate.get_z_loss()
    ((dense * given["dw"]).sum() + balance_loss + z_loss).backward()
    gate.update_selection_bias()
    answer = {
        "weights": dense,
        "balance_loss": balance_loss,
        "z_loss": z_loss,
        "grad.logits": logits.grad,
        "new_bias": gate.selection_bias,
    }
    return {name: tensor.numpy() for name, tensor in answer.items()}
