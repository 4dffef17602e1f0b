"""The output layer's loss and gradients, a chunk of rows at a time: three products, and one workspace.

For a chunk, the back end leaves G, a multiple of the logits' gradient, in the workspace. With r the
factor that turns a row of G into that row's weighted gradient:

    d_hidden = r·(G @ weight),   d_weight += Gᵀ @ (r·hidden),   d_bias += Gᵀ @ r
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from cfe_core.ops.hinge import Hinge
from cfe_core.ops.saved import holds_values
from cfe_core.ops.targets import SKIP
from cfe_kernels import backend
from cfe_kernels.portable.loss import set_columns
from cfe_kernels.portable.memory import large_empty
from cfe_kernels.precision import wide

Rows = Tensor | slice
# Given a chunk's rows and their losses, the weight of each in the gradient, from −1 to 1.
Weigh = Callable[[Rows, Tensor], Tensor]
# With this many rows for each of the weight's columns, bfloat16 logits are as large as a float32 d_weight.
_ROWS_PER_COLUMN = 2


def headroom(dtype: torch.dtype) -> float:
    """A `Head`'s gradients are this many times too large, or float16 would flush small probabilities."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def d_hidden_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def d_weight_dtype(weight: Tensor, target: Tensor, dtype: torch.dtype) -> torch.dtype:
    """bfloat16 if all the rows' logits take less room than a float32 sum: a sweep is then one product.

    Never in a trace, which would be repeated when the number of rows crosses that line.
    """
    narrow = weight.dtype == dtype == torch.bfloat16 and holds_values(target)
    return dtype if narrow and target.shape[0] <= _ROWS_PER_COLUMN * weight.shape[1] else wide(dtype)


class _Unnormalised(NamedTuple):
    """What turns the rows of `exp_product` into gradients."""

    unit: Tensor
    column: Tensor  # the target's
    # What rounding took from the target's entry. Without it a row would not sum to zero, and whatever
    # the weight's rows have in common would leak into d_hidden.
    lost: Tensor


class Head:
    """Sweeps hidden states through one output layer, and sums its gradients over the sweeps."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        d_weight_kind: torch.dtype | None = None,
        want_bias: bool = False,
    ) -> None:
        """`d_weight_kind` is from `d_weight_dtype`, or None if that gradient is not wanted."""
        self.kernels = kernels = backend(weight)
        self.dtype, self.wide = dtype, wide(dtype)
        self.vocabulary = len(weight)
        self.device, self.on_host = weight.device, kernels.on_host(weight)
        weight = weight.to(dtype).contiguous()
        self.weight, self.bias = weight, None if bias is None else bias.contiguous()
        self.most_rows = kernels.chunk_rows(self.vocabulary, dtype, self.device)
        self.has_exp_product = kernels.has_exp_product(weight)
        self._workspace = weight.new_empty(0, self.vocabulary)
        self._means: tuple[Tensor, Tensor | float] | None = None
        self._d_weight = None
        if d_weight_kind is not None:
            self._d_weight = large_empty(weight.shape, d_weight_kind, self.device)
        if d_weight_kind == torch.bfloat16:  # too coarse to add up chunks in
            self.most_rows = _ROWS_PER_COLUMN * weight.shape[1]
        self._d_weight_started = False
        self._uniform: list[Tensor] = []  # each chunk's share of what every row of d_weight has yet to lose
        self._d_bias = weight.new_zeros(self.vocabulary, 1, dtype=self.wide) if want_bias else None

    def gradients(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight's and the bias's, times `headroom`. Call it once, after the last sweep."""
        if self._d_weight is not None and not self._d_weight_started:
            self._d_weight.zero_()
        if self._d_weight is not None and self._uniform:
            self._d_weight -= (torch.stack(self._uniform).sum(0) / self.vocabulary).to(self._d_weight.dtype)
        return self._d_weight, None if self._d_bias is None else self._d_bias[:, 0]

    def sweep(
        self,
        hidden: Tensor,
        target: Tensor,
        smoothing: float,
        weigh: Weigh | None = None,
        d_hidden: Tensor | None = None,
        chunks: list[Rows] | None = None,
    ) -> Tensor:
        """Each row's loss. Given `weigh`, also adds to the gradients and fills the zeroed `d_hidden`."""
        losses = hidden.new_zeros(len(hidden), dtype=self.wide)
        chunks = self._chunks(target) if chunks is None else chunks
        size = min(self.most_rows, sum(len(target[rows]) for rows in chunks))
        if len(self._workspace) < size:
            self._workspace = self.kernels.logits_workspace(size, self.vocabulary, self.dtype, self.device)
        for rows in chunks:
            h, wanted = hidden[rows].to(self.dtype).contiguous(), target[rows]
            if not self.on_host:
                h = torch.where(wanted[:, None] == SKIP, 0, h)  # an ignored row may hold anything
            g = self._workspace[: len(h)]
            loss, pending = self._forward(h, wanted, smoothing, g, weigh is not None)
            losses[rows] = loss
            if weigh is not None:
                self._backward(g, h, rows, weigh(rows, loss).to(self.wide), pending, smoothing, d_hidden)
        return losses

    def sweep_hinge(self, hidden: Tensor, hinge: Hinge, d_hidden: Tensor | None) -> Tensor:
        """Each row's NLL, with the gradients of the hinges' sum."""
        chunks = self._chunks(hinge.target, hinge.runs)
        if chunks or hinge.runs is None:
            return self.sweep(
                hidden, hinge.target, 0.0, lambda rows, nll: hinge(nll, rows)[1], d_hidden, chunks
            )
        # A run may straddle chunks, so whether it is open is known only after a first sweep.
        nll = self.sweep(hidden, hinge.target, 0.0)
        is_open = hinge(nll)[1]
        self.sweep(
            hidden, torch.where(is_open, hinge.target, SKIP), 0.0, lambda rows, _: is_open[rows], d_hidden
        )
        return nll

    def _chunks(self, target: Tensor, runs: Tensor | None = None) -> list[Rows]:
        """The rows of each chunk, less the skipped ones on the CPU. Empty if runs cannot be kept whole."""
        live = (target != SKIP).nonzero()[:, 0] if self.on_host else None
        count = len(target if live is None else live)
        pieces = -(-count // self.most_rows)
        if runs is None or pieces <= 1:
            # Equal chunks, in whole tiles: a small last one would pay for all of d_weight again.
            size = min(-(-count // (128 * max(pieces, 1))) * 128, self.most_rows)
            cuts = [*range(0, count, max(size, 1)), count]
        elif live is None:
            return []
        else:
            runs, cuts = runs[live], [0]
            while (limit := cuts[-1] + self.most_rows) < count:
                cuts.append(int(torch.searchsorted(runs, runs[limit])))
                if cuts[-1] == cuts[-2]:
                    return []
            cuts.append(count)
        spans = itertools.starmap(slice, itertools.pairwise(cuts))
        return [span if live is None or count == len(target) else live[span] for span in spans]

    def _forward(
        self, h: Tensor, target: Tensor, smoothing: float, g: Tensor, differentiate: bool
    ) -> tuple[Tensor, _Unnormalised | None]:
        """Fills g. Returns the losses and, unless g is a finished gradient, what it lacks."""
        t = self.kernels.target_logits(h, self.weight, self.bias, target)
        # With more smoothing than this, the two parts of an unnormalised gradient would cancel.
        if smoothing > 0.5 or not (self.has_exp_product or self.dtype == torch.bfloat16):
            self.kernels.product(h, self.weight.T, g)
            scale = torch.full_like(t, headroom(self.dtype))
            gradient = {"scale": scale, "out": g} if differentiate else {}
            return self.kernels.softmax_rows(
                g, target, smoothing, bias=self.bias, target_logit=t, **gradient
            ), None

        fill = self.kernels.exp_product if self.has_exp_product else self._through_the_row_kernel
        loss, unit = fill(h, self.weight, self.bias, target, t, smoothing, g)
        pending = None
        if differentiate:
            column = target.clamp(0, self.vocabulary - 1)
            stored = g.gather(1, column[:, None])[:, 0]
            pending = _Unnormalised(unit, column, smoothing + torch.expm1(-loss) - unit * stored)
        if smoothing:
            mean_weight, mean_bias = self._vocabulary_means()
            gap = t - (h * mean_weight).sum(1) - mean_bias
            loss = torch.where(target == SKIP, 0, loss.add_(gap, alpha=smoothing))
        return loss, pending

    def _through_the_row_kernel(
        self,
        h: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        t: Tensor,
        smoothing: float,
        g: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`exp_product` from a library product. In that form, the target's rounding can be restored."""
        self.kernels.product(h, weight.T, g)
        unit = torch.ones_like(t)
        nll = self.kernels.softmax_rows(g, target, 0.0, bias=bias, target_logit=t, scale=unit, out=g)
        if smoothing:
            at_target = (smoothing + torch.expm1(-nll)) * (target != SKIP)
            set_columns(g, target.clamp(0, self.vocabulary - 1), at_target)
        return nll, unit

    def _backward(
        self,
        g: Tensor,
        h: Tensor,
        rows: Rows,
        weights: Tensor,
        pending: _Unnormalised | None,
        smoothing: float,
        d_hidden: Tensor | None,
    ) -> None:
        if self.on_host and not weights.all():
            kept = _move_to_front(g, weights != 0)
            if not len(kept):
                return
            g, h, weights = g[: len(kept)], h[kept], weights[kept]
            pending = pending and _Unnormalised(*(x[kept] for x in pending))
            rows = kept + rows.start if isinstance(rows, slice) else rows[kept]
        r = (weights * pending.unit if pending else weights)[:, None]
        # The epilogue cannot subtract ε/V from a row before it has the row's sum. That term has rank one.
        uniform = smoothing * weights[:, None] if smoothing and pending else None
        if d_hidden is not None:
            d_h = torch.empty_like(h, dtype=self.wide)
            self.kernels.product(g, self.weight, d_h)
            d_h *= r
            if pending:
                d_h.addcmul_((weights * pending.lost)[:, None], self.weight.index_select(0, pending.column))
            if uniform is not None:
                d_h.addcmul_(uniform, self._vocabulary_means()[0], value=-1)
            d_hidden[rows] = d_h.to(d_hidden.dtype)
        if self._d_weight is not None:
            weighted = torch.mul(h, r, out=torch.empty_like(h))
            self.kernels.product(g.T, weighted, self._d_weight, accumulate=self._d_weight_started)
            self._d_weight_started = True
            if uniform is not None:
                self._uniform.append((uniform * h).sum(0))
        if self._d_bias is not None:
            self.kernels.product(g.T, r.to(self.dtype), self._d_bias, accumulate=True)
            if uniform is not None:
                self._d_bias.sub_(uniform.sum(), alpha=1 / self.vocabulary)

    def _vocabulary_means(self) -> tuple[Tensor, Tensor | float]:
        if self._means is None:
            mean_bias = 0.0 if self.bias is None else self.bias.mean(dtype=self.wide)
            self._means = self.kernels.column_means(self.weight), mean_bias
        return self._means


def _move_to_front(g: Tensor, keep: Tensor) -> Tensor:
    """Fills the holes among g's first rows with kept rows from its end. Returns their new order."""
    count = int(keep.sum())
    holes, movers = (~keep[:count]).nonzero()[:, 0], keep[count:].nonzero()[:, 0] + count
    for hole, mover in zip(holes.tolist(), movers.tolist(), strict=True):
        g[hole] = g[mover]  # row by row: a gathered copy would be a second workspace
    return torch.arange(count, device=g.device).index_copy_(0, holes, movers)
