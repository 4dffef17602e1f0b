"""The launcher of `csrc/attention_layout.cu`."""

import torch
from torch import Tensor

from cfe_kernels import checked_layout
from cfe_kernels.cuda.launch import launch


def attention_layout(
    offsets: tuple[Tensor, Tensor],
    rows: tuple[int, int],
    longest: tuple[int, int],
    causal: bool,
    device: torch.device,
) -> list[Tensor]:
    offsets_q, offsets_k = (x.long().to(device, non_blocking=True).contiguous() for x in offsets)
    edges, fill = checked_layout.allocate(offsets_q)
    launch(
        "attention_layout",
        edges,
        offsets_q=offsets_q,
        offsets_k=offsets_k,
        edges=edges,
        fill=fill,
        longest_q=min(longest[0], rows[0]),
        longest_k=min(longest[1], rows[1]),
        count=len(offsets_q),
        rows_q=rows[0],
        rows_k=rows[1],
    )
    return [edges, fill]
