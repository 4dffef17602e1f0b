"""The work in the roofline table: each op of a CFE step, forward and backward, and then the step.

A case takes `Sizes` and gives two functions, which build our work and the stock work.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import cfe_core as cfe
from bench.lengths import fitted
from bench.test_step import SPECIAL_IDS, corpus, sorted_batch
from cfe_core.demo.comparison import our_step, padded, stock_step
from cfe_core.devices import dtype_name
from cfe_core.ops.activation import activated_linear
from cfe_core.ops.attention import Segments
from cfe_core.train.models import transformer
from cfe_core.train.recipe import Recipe
from cfe_kernels import backend


class Sizes(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    recipe: Recipe = Recipe.load("base-cfe")
    vocabulary: int = 32000

    def tiny(self):
        shape = {"width": 32, "heads": 2, "layers": 1, "feed_forward": 32, "batch_tokens": 256}
        return self._replace(recipe=dataclasses.replace(self.recipe, **shape), vocabulary=100)

    def leaf(self, *shape, dtype=None):
        x = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return x.normal_(std=0.1).requires_grad_()

    def targets(self):
        return torch.randint(self.vocabulary, (self.recipe.batch_tokens,), device=self.device)


def both_ways(function, *leaves):
    """Builds the work of a forward and a backward pass."""

    def build():
        upstream = torch.ones_like(function(*leaves))
        return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)

    return build


def loss(sizes):
    rows, width, target = sizes.recipe.batch_tokens, sizes.recipe.width, sizes.targets()
    leaves = sizes.leaf(rows, width), sizes.leaf(rows, width), sizes.leaf(sizes.vocabulary, width)
    teacher = 1 + 39 * (target % 2).float()  # half of the hinges are closed

    def stock(hidden, second, weight):
        nll = F.cross_entropy((second @ weight.T).float(), target, reduction="none")
        mle = F.cross_entropy((hidden @ weight.T).float(), target, label_smoothing=0.1)
        return mle + F.relu(0.1 + nll - teacher).mean()

    return both_ways(lambda *x: cfe.cfe_loss(*x, target, teacher).total, *leaves), both_ways(stock, *leaves)


def row_kernel(sizes):
    target = sizes.targets()
    logits, scale = sizes.leaf(len(target), sizes.vocabulary), torch.ones_like(target, dtype=torch.float32)

    def ours():
        z = logits.detach().clone()
        return lambda: backend(z).softmax_rows(z, target, 0.1, scale=scale, out=z)

    return ours, both_ways(lambda z: F.cross_entropy(z.float(), target, label_smoothing=0.1), logits)


def norm(sizes):
    rows, width = 2 * sizes.recipe.batch_tokens, sizes.recipe.width
    wide = [sizes.leaf(*shape, dtype=torch.float32) for shape in ((rows, width), (width,), (width,))]
    leaves = sizes.leaf(rows, width), *wide
    return (
        both_ways(lambda *x: cfe.residual_layer_norm(*x, dropout_p=0.1), *leaves),
        both_ways(lambda x, residual, *y: F.layer_norm(residual + F.dropout(x, 0.1), (width,), *y), *leaves),
    )


def activation(sizes):
    rows, width, inner = 2 * sizes.recipe.batch_tokens, sizes.recipe.width, sizes.recipe.feed_forward
    leaves = sizes.leaf(rows, width), sizes.leaf(inner, width), sizes.leaf(inner)
    return (
        both_ways(lambda *x: activated_linear(*x, "relu", 0.0), *leaves),
        both_ways(lambda *x: F.relu(F.linear(*x)), *leaves),
    )


def attention(sizes):
    """The encoder's, on a random batch, which stock pads."""
    recipe, lengths = sizes.recipe, fitted(sizes.recipe.batch_tokens)[0]
    lengths = torch.from_numpy(lengths[lengths.cumsum() <= recipe.batch_tokens])
    rows, longest, shape = (
        int(lengths.sum()),
        int(lengths.max()),
        (recipe.heads, recipe.width // recipe.heads),
    )
    packed = [sizes.leaf(rows, *shape) for _ in "qkv"]
    segments = Segments.of(
        (F.pad(lengths.cumsum(0), (1, 0)),) * 2, (rows,) * 2, (longest,) * 2, False, packed[0]
    )
    mask = (torch.arange(longest) < lengths[:, None]).to(sizes.device)[:, None, None]
    return (
        both_ways(lambda *x: segments.attend(x, recipe.heads, 0.0, shape[1] ** -0.5), *packed),
        both_ways(
            lambda *x: F.scaled_dot_product_attention(*(y.transpose(1, 2) for y in x), mask),
            *(sizes.leaf(len(lengths), longest, *shape) for _ in "qkv"),
        ),
    )


def step(sizes, stock_batch="random"):
    """Ours always takes a random batch. Stock takes that one, or as many tokens sorted by length."""
    recipe = dataclasses.replace(sizes.recipe, precision=dtype_name(sizes.dtype))
    model = transformer(recipe, sizes.vocabulary, **SPECIAL_IDS).to(sizes.device)
    data = corpus(fitted(recipe.batch_tokens)[:2], recipe.batch_tokens, sizes.vocabulary)
    pairs = data.epoch()[0]

    def stock():
        if stock_batch == "random":
            return stock_step(model, recipe, padded(data, pairs, model))
        real = data.source.lengths[pairs].sum() + data.target.lengths[pairs].sum()
        alike = corpus(sorted_batch(fitted(100_000)[:2], real), recipe.batch_tokens, sizes.vocabulary)
        return stock_step(model, recipe, padded(alike, np.arange(len(alike.source)), model))

    return lambda: our_step(model, recipe, data, pairs), stock


CASES = {
    "cfe_loss": loss,
    "row kernel": row_kernel,
    "residual, dropout and norm": norm,
    "linear and ReLU": activation,
    "attention": attention,
    "step, random batch": step,
    "step, stock sorted by length": lambda sizes: step(sizes, "sorted"),
}
