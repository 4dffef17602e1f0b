"""A training step's floor: its matrix products alone."""

import torch

from bench.result_file import FLOOR, PEAK

SQUARE = 8192  # a product of this side runs at a card's peak rate


def bounds(layers, device, dtype):
    """For `race`: the floor, and on a GPU as many multiplications in products that suit it best."""
    peak = {PEAK: lambda: at_the_peak_rate(layers, device, dtype)} if device.type == "cuda" else {}
    return {FLOOR: lambda: products(layers, device, dtype), **peak}


def at_the_peak_rate(layers, device, dtype, side=SQUARE):
    total = sum(
        outputs * inputs * (rows + 2 * with_gradient) for outputs, inputs, rows, with_gradient in layers
    )
    whole, rest = divmod(round(total / side**2), side)
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)

    def work():
        for rows in [side] * whole + [rest]:
            torch.mm(left[:rows], right, out=out[:rows])

    return work


def products(layers, device, dtype):
    """For each layer's (outputs, inputs, rows, rows with a gradient): its product, and its two gradients."""
    operands = {}
    for case in set(layers):
        outputs, inputs, rows, _ = case
        sizes = (rows, inputs), (outputs, inputs), (rows, outputs)
        operands[case] = [torch.randn(size, device=device, dtype=dtype) for size in sizes + sizes[:2]]

    def work():
        for case in layers:
            (x, weight, y, d_x, d_weight), rows = operands[case], case[3]
            torch.mm(x, weight.T, out=y)
            torch.mm(y[:rows], weight, out=d_x[:rows])
            torch.mm(y[:rows].T, x[:rows], out=d_weight)

    return work
