"""The ops alone, in a small language model of your own that compiles as one graph. It learns to count.

python examples/own_model.py
"""

import torch
from torch import nn

import cfe_core as cfe


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=100, width=32, heads=2):
        super().__init__()
        self.heads, self.embed = heads, nn.Embedding(vocabulary, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        self.loss = cfe.nn.LinearCrossEntropyLoss()

    def forward(self, ids, labels, offsets, longest):
        hidden = self.embed(ids)  # [tokens, width]: the sentences lie end to end
        q, k, v = self.qkv(hidden).unflatten(1, (3, self.heads, -1)).unbind(1)
        mixed = cfe.varlen_attention(q, k, v, offsets, offsets, longest, longest, causal=True)
        hidden = cfe.residual_layer_norm(self.out(mixed.flatten(1)), hidden, self.norm.weight, self.norm.bias)
        return self.loss(hidden, self.head.weight, labels, self.head.bias)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.compile(LanguageModel().to(device), fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
ids = torch.cat([torch.arange(start, stop) for start, stop in ((0, 30), (20, 25), (50, 99))]).to(device)
offsets = torch.tensor([0, 30, 35, 84], device=device)
for _ in range(30):
    loss = model(ids, ids + 1, offsets, 49)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(f"loss {loss.item():.3f}")
