"""A tiny language model for the scripts in this folder."""

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH = 32, 16, 8
FLOPS_OF_A_TOKEN = 6 * (12 * WIDTH**2 + WIDTH * VOCABULARY) + 12 * WIDTH * LENGTH


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        heads = (each.unsqueeze(1) for each in self.c_attn(hidden).chunk(3, -1))
        return hidden + self.c_proj(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).squeeze(1))


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(VOCABULARY, WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.mlp(self.attention(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(-1, 1).flatten())


def rows(count):
    return torch.randint(VOCABULARY, (count, LENGTH))
