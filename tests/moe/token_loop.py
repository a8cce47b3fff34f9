"""An MoE layer as plain loops over tokens, in NumPy. Expert e is `tanh(x @ experts[e])`."""

import math

import numpy as np


def softmax(z):
    return np.exp(z - z.max()) / np.exp(z - z.max()).sum()


def route(logits, kind, n_local, n_group, k, draws, **options):
    """(weights, experts with -1 for dropped, balance loss)."""
    n_token, n_expert = logits.shape
    per_group = -(-n_token // n_group)
    groups = [list(range(n_token))[g * per_group : (g + 1) * per_group] for g in range(n_group)]
    if kind == "switch":
        logits = logits + 0.9 + 0.2 * draws.reshape(logits.shape)
    chosen = [sorted(range(n_expert), key=lambda e, z=z: (-z[e], e))[:k] for z in logits]
    scores = [
        1 / (1 + np.exp(-z)) if options.get("score") == "sigmoid" else softmax(z) for z in logits
    ]
    if kind in ("naive", "gshard"):
        weights = [z[c] for z, c in zip(logits, chosen, strict=True)]
    elif options.get("score") == "topk_softmax":
        weights = [softmax(z[c]) for z, c in zip(logits, chosen, strict=True)]
    else:
        weights = [p[c] for p, c in zip(scores, chosen, strict=True)]
    if options.get("renormalize") == "before_drop":
        weights = [w / w.sum() for w in weights]

    kept = np.array(chosen, int).reshape(n_token, k)
    for e in range(n_expert):
        for tokens, room in _queues(kind, groups, len(groups[e // n_local]), k, n_expert, options):
            slots = [(t, j) for t in tokens for j in range(k) if chosen[t][j] == e]
            if options.get("drop_policy") == "score":
                slots.sort(key=lambda slot: -weights[slot[0]][slot[1]])
            for slot in slots[room:]:
                kept[slot] = -1
    for t in range(n_token):
        if kind == "gshard" and 2 * weights[t][1] < draws.ravel()[t]:
            kept[t, 1] = -1
        if options.get("renormalize") == "after_drop":
            weights[t] = weights[t] * (kept[t] >= 0) / ((weights[t] * (kept[t] >= 0)).sum() or 1)

    losses = []
    for tokens in [range(n_token)] if options.get("balance_loss") == "global" else groups:
        slots = [e for t in tokens for e in (kept if kind == "switch" else chosen)[t] if e >= 0]
        total = sum(scores[t][e] / scores[t].sum() for t in tokens for e in slots)
        if not slots or kind == "naive":
            losses.append(0)
        elif kind == "gshard":
            losses.append(n_local**2 / n_expert * total / len(tokens) ** 2)
        else:
            losses.append(
                n_expert * total / len(slots) / len(slots if kind == "switch" else tokens)
            )
    return weights, kept, np.mean(losses)


def _queues(kind, groups, owners_tokens, k, n_expert, options):
    """The tokens that compete for one expert, and how many slots they share."""
    everyone, factor = [t for group in groups for t in group], options.get("capacity_factor")
    if kind in ("gshard", "switch"):
        return [(everyone, math.ceil(options["capacity"][0] * owners_tokens))]
    if factor is None:
        return []
    if options["capacity_scope"] == "shared":
        return [(everyone, math.ceil(len(groups) * owners_tokens * k / n_expert * factor))]
    return [(group, math.ceil(len(group) * k / n_expert * factor)) for group in groups]


def layer(x, gate_weight, gate_bias, experts, *settings, **options):
    tokens = x.reshape(-1, x.shape[-1])
    weights, kept, balance = route(tokens @ gate_weight + gate_bias, *settings, **options)
    y = np.zeros_like(tokens)
    for (t, j), e in np.ndenumerate(kept):
        if e >= 0:
            y[t] += weights[t][j] * np.tanh(tokens[t] @ experts[e])
    return y.reshape(x.shape), kept, balance
