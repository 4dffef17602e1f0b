"""Holds a whole step to stock's gradients. A random model's loss hardly depends on its layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cfe_core.train.step import Batch, Step, autocast

RATES = ("p", "dropout", "attention_dropout", "activation_dropout")


def tolerance(dtype: torch.dtype) -> float:
    """On the whole gradient, relative to its norm."""
    return 2e-3 if dtype == torch.float32 else 0.1


@contextmanager
def without_dropout(*models: torch.nn.Module) -> Iterator[None]:
    """Two contenders would draw different masks."""
    modules = [module for model in models for module in model.modules()]
    rates = [(x, name, rate) for x in modules for name in RATES if type(rate := vars(x).get(name)) is float]
    for module, name, _ in rates:
        setattr(module, name, 0.0)
    try:
        yield
    finally:
        for module, name, rate in rates:
            setattr(module, name, rate)


def check_step(
    step: Step, batch: Batch, labels: int, stock: torch.nn.Module, stock_loss: Callable[[], torch.Tensor]
) -> None:
    """`step` must be new, with the weights of `stock`, and must not clip."""
    named = {name: x for name, x in stock.train().named_parameters() if x.requires_grad}
    with without_dropout(stock, step.weights.working):
        with autocast(step.device, step.dtype):
            loss = stock_loss()
        expected = torch.autograd.grad(loss, list(named.values()))
        step([batch], labels, 1)
    errors = (step.weights.gradients[name] - x for name, x in zip(named, expected, strict=True))
    error, size = (torch.stack([x.norm() for x in tensors]).norm() for tensors in (errors, expected))
    assert error <= tolerance(step.dtype) * size, f"our gradient is {error / size:.2%} from stock's"
