"""GPT-2 as PyTorch's users write it, with its fused attention: the benchmarks' peer."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x):
        parts = self.qkv(x).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """With `checkpointing`, each block keeps only its input."""

    def __init__(self, vocabulary, length, width, layers, heads, checkpointing=False):
        super().__init__()
        self.table = nn.Parameter(torch.empty(vocabulary, width).normal_(std=0.02))
        self.positions = nn.Parameter(torch.empty(length, width).normal_(std=0.02))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.checkpointing = nn.LayerNorm(width), checkpointing

    def forward(self, tokens):
        """Scores (n T, vocabulary)."""
        x = functional.embedding(tokens, self.table) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointing else block(x)
        return functional.linear(self.norm(x).flatten(0, 1), self.table)
