"""What the scripts in this folder share. None of them knows of simmesh.

Each runs on one process and on several, with the same global batch. The variable BUG names a bug
to plant in the parallel run.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
BUG = os.environ.get("BUG") if WORLD > 1 else None
VOCAB, WIDTH, HEAD, LENGTH, BATCH = 37, 24, 6, 12, 12


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (w(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.q, self.k, self.v))
        return self.o(self.attend(*heads).transpose(1, 2).flatten(2))

    def attend(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm2(x)))))


class Decoder(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def start():
    dist.init_process_group("gloo")
    torch.manual_seed(0)


def batches(part=0, parts=1, steps=4):
    """One part of each step's global batch, as inputs and labels."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(steps):
        text = torch.randint(VOCAB, (BATCH, LENGTH + 1), generator=generator).chunk(parts)[part]
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def cross_entropy(logits, labels):
    return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())
