"""A training step of the encoder-decoders that keep their stock layers, and so a padded batch.

T5's attention has a position bias, and FSMT's decoder hides padding that may still have a label: packed
attention computes neither. The stock forward runs without its head, which the fused loss replaces. For CFE
the second pass is stacked below the first along the batch, and its cross-attention is the all-ones constant.
"""

import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cfe_core.hf.families import shifted
from cfe_core.hf.layer import ones_constant
from cfe_core.hf.loss import PackedOutput, Targets, head_sums, per_token
from cfe_core.hf.overlay import replacing
from cfe_core.hf.plain import is_fusable, refuse_intercepted, refuse_own_attention
from cfe_core.hf.shared_rows import share_rows
from cfe_core.hf.subclasses import Methods
from cfe_core.hf.tables import step_tables
from cfe_core.hf.translator import INPUTS, evaluated
from cfe_core.hf.unpad import check_pairs, dtype_of, has_neftune, packable
from cfe_core.ops.hinge import number_runs
from cfe_core.packed import IGNORE
from cfe_kernels import backend


def _is_stacked(memory: Tensor | None) -> bool:
    """Some of these stacks pass no keywords on, so the memory tells: it has a fourth axis, of size 1."""
    return memory is not None and memory.dim() == 4


def _t5_methods(stock: Any) -> dict[str, Any]:
    """For the whole sublayer, so that the second pass skips its norm. States are [batch, length, width]."""
    name = list(inspect.signature(stock.forward).parameters)[2]  # the memory's, which UMT5 names otherwise

    def forward(self: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _is_stacked(kwargs.get(name)):
            return stock.forward(self, hidden, *args, **kwargs)
        first, second = hidden.chunk(2)
        kwargs[name] = kwargs[name].squeeze(3)
        if (mask := kwargs.get("attention_mask")) is not None:
            kwargs["attention_mask"] = mask[: len(first)]
        first, *others = stock.forward(self, first, *args, **kwargs)
        constant = ones_constant(self.EncDecAttention.v, self.EncDecAttention.o, hidden)
        return torch.cat([first, second + self.dropout(constant.expand_as(second))]), *others

    return {"forward": forward}


def _fsmt_methods(stock: Any) -> dict[str, Any]:
    """For the attention alone. States are [length, batch, width]."""

    def forward(self: Any, query: Tensor, key: Tensor, key_padding_mask: Any = None, **kwargs: Any) -> Any:
        if not _is_stacked(key):
            return stock.forward(self, query, key, key_padding_mask, **kwargs)
        mask = None if key_padding_mask is None else key_padding_mask[: key.shape[1]]
        first, weights = stock.forward(self, query[:, : key.shape[1]], key.squeeze(3), mask, **kwargs)
        constant = ones_constant(self.v_proj, self.out_proj, query)
        return torch.cat([first, constant.to(first.dtype).expand_as(first)], 1), weights

    return {"forward": forward}


class _Family(NamedTuple):
    head: str  # its path in the model
    crosses: Callable[[Any], bool]  # whether a module is the cross-attention that gets `methods`
    methods: Methods
    starts_with_last_label: bool  # elsewhere a fixed token starts
    shares_rows: bool  # its positions are relative, and its attention takes any mask


_T5 = _Family("lm_head", lambda module: "EncDecAttention" in module._modules, _t5_methods, False, True)
_FSMT = _Family(
    "model.decoder.output_projection",
    lambda module: vars(module).get("encoder_decoder_attention", False),
    _fsmt_methods,
    True,
    False,
)
_FAMILIES = {
    "t5": ("T5ForConditionalGeneration", _T5),
    "mt5": ("MT5ForConditionalGeneration", _T5),
    # In transformers 5.17 a mask changes what UMT5's decoder computes: without one it is not causal.
    "umt5": ("UMT5ForConditionalGeneration", _T5._replace(shares_rows=False)),
    "longt5": ("LongT5ForConditionalGeneration", _T5._replace(shares_rows=False)),
    "fsmt": ("FSMTForConditionalGeneration", _FSMT),
}
ARCHITECTURES = [architecture for architecture, _ in _FAMILIES.values()]
AS_STOCK: dict[str, Any] = {}


def _family(model: Any) -> _Family:
    return _FAMILIES[model.config.model_type][1]


def check_config(config: Any) -> None:
    """The stock layers compute whatever it asks for."""


def parts(model: Any) -> list[tuple[nn.Module, Methods]]:
    family = _family(model)
    return [(module, family.methods) for module in model.get_decoder().modules() if family.crosses(module)]


def fast_paths(model: Any) -> dict[str, bool]:
    return {"fused loss": is_fusable(attrgetter(_family(model).head)(model)), "all-ones shortcut": True}


def packed_forward(model: Any, *_: Any, **__: Any) -> Any:
    raise ValueError(f"{type(model).__name__} does not run packed: give it a padded batch with labels")


def labelled_forward(model: Any, stock: Callable[..., Any], inputs: dict[str, Any], targets: Targets) -> Any:
    labels, teacher_nll, groups, tokens = targets
    family = _family(model)
    if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
        inputs["decoder_input_ids"] = shifted(model.config, labels, family.starts_with_last_label)
    if not model.training:
        return evaluated(model, stock, inputs, targets)
    given = packable(model, inputs, INPUTS)
    check_pairs(given["input_ids"], given["decoder_input_ids"], labels, teacher_nll, groups)
    _refuse_intercepted(model, family, teacher_nll is not None)
    index, groups = _counted(labels, groups)  # first, while the device has no work to wait for

    source_mask, slots = given["attention_mask"], index
    if _may_share_rows(model, labels) and (shared := share_rows(given, labels)):
        (source_mask, given), slots = shared.inputs(given, dtype_of(model)), shared.slots_of(index)
    states = _states(model, stock, given, source_mask, stacked=teacher_nll is not None)
    passes = states.reshape(-1, given["decoder_input_ids"].numel(), states.shape[-1])
    passes = passes.index_select(1, slots).flatten(0, 1)
    scores = None if teacher_nll is None else teacher_nll.take(index)
    head = attrgetter(family.head)(model)
    sums = head_sums(head, None, model.cfe_settings, passes, labels.take(index), scores, groups)
    return PackedOutput(**per_token(sums, labels, tokens))


def _may_share_rows(model: Any, labels: Tensor) -> bool:
    """A GPU would wait for the masks to be read, and NEFTune's noise depends on the padded batch's shape."""
    if torch.compiler.is_compiling() or has_neftune(model.get_input_embeddings()):
        return False
    return _family(model).shares_rows and backend(labels.new_empty(0, dtype=dtype_of(model))).on_host(labels)


def _states(
    model: Any, stock: Callable[..., Any], given: dict[str, Any], source_mask: Tensor | None, stacked: bool
) -> Tensor:
    """What the stock model hands its head: [batch, length, width], or twice the batch."""
    family, encoder = _family(model), model.get_encoder()
    # FSMT finds its positions from the ids, so it must look them up itself.
    tables = encoder.embed_tokens, model.get_decoder().embed_tokens
    source_table, target_table = (None, None) if family is _FSMT else step_tables(*tables)

    def embedded(table: Any, ids: Tensor, prefix: str = "") -> dict[str, Tensor]:
        return {f"{prefix}input_ids": ids} if table is None else {f"{prefix}inputs_embeds": table(ids)}

    source = embedded(source_table, given["input_ids"])
    memory = encoder(**source, attention_mask=source_mask, return_dict=True)[0]
    given = {name: torch.cat([x, x]) if stacked and x is not None else x for name, x in given.items()}
    memory = memory[..., None] if stacked else memory
    target = embedded(target_table, given.pop("decoder_input_ids"), "decoder_")
    headless = replacing(model, family.head, lambda states: states)
    return stock(headless, **given, **target, encoder_outputs=(memory,), use_cache=False).logits


@torch.compiler.disable
def _counted(labels: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The flat places of the labels, and their groups. This waits for the device."""
    counted = labels != IGNORE
    index = counted.reshape(-1).nonzero()[:, 0]
    return index, None if groups is None else number_runs(groups, counted)[index]


@torch.compiler.disable
def _refuse_intercepted(model: Any, family: _Family, stacked: bool) -> None:
    """The modules between the model and its head are not called, nor is attention for the second pass."""
    path = family.head.split(".")
    skipped = [model.get_submodule(".".join(path[:depth])) for depth in range(1, len(path))]
    if stacked:
        skipped += [part.EncDecAttention for part, _ in parts(model) if family is not _FSMT]
        refuse_own_attention(model)
    refuse_intercepted(model, skipped)
