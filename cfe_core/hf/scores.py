"""Carries a teacher's scores from a data set to a patched model, and sees that they arrive."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from cfe_core.hf import causal
from cfe_core.hf.kinds import find
from cfe_core.hf.subclasses import Patched

# Each column's type, and its padding: a score of +inf is in no hinge.
_COLUMNS = {"teacher_nll": (torch.float32, math.inf), "groups": (torch.int64, -1)}


def require_scores(model: nn.Module, required: bool = True) -> None:
    """Says that a patched model trains with CFE, as `CFECollator` does. Call it with any other collator.

    A training batch without `teacher_nll` is then an error, wherever the scores were lost, and any `Trainer`
    built from now on logs the parts of the loss.
    """
    if required:
        _check_patched(find(model)[0])
        _expect_scores(model)
    else:
        vars(find(model)[0]).pop("cfe_requires_scores", None)


def _expect_scores(model: nn.Module) -> nn.Module:
    """Marks the `transformers` model within, which may be patched later, and returns it."""
    from cfe_core.hf.trainer_log import join_every_trainer  # imports the Trainer, which takes seconds

    inner, kind = find(model)
    if kind is causal:
        raise ValueError(f"CFE needs an encoder-decoder; {type(inner).__name__} is causal")
    inner.cfe_requires_scores = True
    join_every_trainer()
    return inner


def _check_patched(model: nn.Module) -> None:
    if not isinstance(model, Patched):
        raise ValueError(
            "the model is not patched, and would ignore the teacher's scores: "
            "call cfe_core.hf.patch(model) first"
        )


class CFECollator:
    """`DataCollatorForSeq2Seq`, with its `options`, that pads `teacher_nll` and `groups` like the labels.

    It does what `require_scores(model)` does, before or after `patch`. Validation data needs no scores.
    """

    def __init__(self, tokenizer: Any, model: nn.Module, **options: Any) -> None:
        from transformers import DataCollatorForSeq2Seq

        self.tokenizer, self._model = tokenizer, _expect_scores(model)
        # Without the model: a patched one shifts the labels itself, and FSMT's own shift overwrites them.
        self._collate = DataCollatorForSeq2Seq(tokenizer, **options)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's workers get no patched model: it is large, and its hooks may not pickle."""
        return vars(self) | ({"_model": None} if isinstance(self._model, Patched) else {})

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Any:
        if self._model is not None:
            _check_patched(self._model)
        if "input_ids" not in examples[0]:
            raise ValueError(
                "the examples came without input_ids: if a wrapper, such as torch.compile's, hides the "
                "model's signature from the Trainer, set remove_unused_columns=False"
            )
        batch = self._collate([{k: v for k, v in x.items() if k not in _COLUMNS} for x in examples])
        for name in _COLUMNS:
            if any(example.get(name) is not None for example in examples):
                batch[name] = self._padded(name, examples, batch["labels"])
        return batch

    def _padded(self, name: str, examples: Sequence[Mapping[str, Any]], labels: Tensor | None) -> Tensor:
        if labels is None:
            raise ValueError(f"the examples have {name} and no labels")
        for example in examples:
            if (values := example.get(name)) is None or len(values) != len(example["labels"]):
                raise ValueError(
                    f"{name} must have a value for each of an example's {len(example['labels'])} labels; got "
                    f"{'none' if values is None else len(values)}: add the scores last, to every example"
                )
        dtype, padding = _COLUMNS[name]
        rows = [torch.as_tensor(example[name], dtype=dtype) for example in examples]
        full = torch.empty(labels.shape[1], dtype=dtype)  # the labels may be padded past the longest
        return pad_sequence([*rows, full], True, padding, self.tokenizer.padding_side)[:-1]
