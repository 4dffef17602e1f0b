"""A training step's floor: its matrix products alone."""

import torch


def products(layers, device, dtype):
    """For each layer's (outputs, inputs, rows, rows with a gradient): its product, and its two gradients."""
    operands = {}
    for case in set(layers):
        outputs, inputs, rows, _ = case
        sizes = (rows, inputs), (outputs, inputs), (rows, outputs)
        operands[case] = [torch.randn(size, device=device, dtype=dtype) for size in sizes * 2]

    def work():
        for case in layers:
            (x, weight, d_y, d_x, d_weight, y), rows = operands[case], case[3]
            torch.mm(x, weight.T, out=y)
            torch.mm(d_y[:rows], weight, out=d_x[:rows])
            torch.mm(d_y[:rows].T, x[:rows], out=d_weight)

    return work
