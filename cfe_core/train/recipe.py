"""A recipe: every setting of a run, from a TOML file."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from cfe_core.data.prompts import Prompts
from cfe_core.data.rows import Concat
from cfe_core.train.settings import Table, check_keys, check_value, merged, parse_setting, read
from cfe_core.train.stages import Stage, scheduled_stages

# A run may be resumed with other values of these.
ADJUSTABLE = (
    *("max_steps", "max_epochs", "min_epochs", "patience"),
    *("max_minutes", "keep_checkpoints", "tensorboard", "bleu_pairs"),
    *("log_every", "save_every", "beam", "length_penalty", "cuda_graph"),
    *("activation_checkpointing", "compile", "pipeline_parallel", "tensor_parallel", "shards"),
)
# Keys that mean something to one kind of model only.
_FOR_ENCODER_DECODERS = (
    *("objective", "margin", "hinge", "activation_dropout", "decay_steps", "batch_tokens"),
    *("max_epochs", "min_epochs", "patience", "second_pass", "horizon", "bleu_pairs"),
)
_FOR_CAUSAL_MODELS = (
    *("key_value_heads", "tied_embeddings", "data", "row_length", "batch_rows", "concat", "steps"),
    *("final_learning_rate", "prompt", "context_prompt", "context_sentences"),
)


@dataclass(frozen=True)
class Recipe:
    """The defaults are Transformer base as the CFE paper trains it. 0 turns a limit off."""

    objective: Literal["mle", "cfe", "no-cl", "ss", "cass", "tfn"] = "mle"
    label_smoothing: float = 0.1
    smoothing: Literal["torch", "fairseq"] = "fairseq"
    margin: float = 0.1
    hinge: Literal["token", "sentence"] = "token"
    second_pass: Literal["constant", "printed"] = "constant"
    horizon: int = 300_000  # steps, over which scheduled sampling runs its course

    # The shape of a new model. One that training starts from keeps its own.
    width: int = 512
    layers: int = 6
    heads: int = 8
    feed_forward: int = 2048
    positions: int = 1024
    key_value_heads: int = 0  # 0: as many as `heads`
    tied_embeddings: bool = False
    needs_init: bool = False  # the recipe is for continuing a checkpoint

    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0

    learning_rate: float = 5e-4
    warmup_steps: int = 4000
    decay_steps: int = 0  # 0: an inverse square root; else a straight line to this step or a later max_steps
    beta1: float = 0.9
    beta2: float = 0.98
    weight_decay: float = 0.0
    clip_norm: float = 0.0

    batch_tokens: int = 3584
    accumulate: int = 1  # batches in a step
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    cuda_graph: bool = True
    activation_checkpointing: bool = False
    compile: bool = False  # each block
    seed: int = 1

    # Ranks that these leave over are replicas.
    pipeline_parallel: int = 1
    tensor_parallel: int = 1
    shards: int = 1  # FSDP's; 0: all that are left over

    max_steps: int = 0
    max_epochs: int = 0
    min_epochs: int = 0  # before patience can end the run
    patience: int = 0  # validations in a row without a new best
    valid_every: int = 0  # steps; 0: after each epoch
    save_every: int = 0  # steps; the run is also saved at each validation
    log_every: int = 50
    max_minutes: float = 0.0  # of one call, which then saves and stops
    keep_checkpoints: int = 0  # the models of this many last validations, for averaging
    tensorboard: bool = False
    bleu_pairs: int = 0  # each validation translates this many of its pairs, greedily

    # Saved with the model, for `generate`.
    beam: int = 6
    length_penalty: float = 0.6

    # A recipe with stages trains a causal model; see `stages.py`.
    stages: Table = field(default_factory=dict)
    schedules: Table = field(default_factory=dict)  # lists of stages, by name
    schedule: str = ""
    data: Table = field(default_factory=dict)  # how each name of `--data` is read
    row_length: int = 2048
    batch_rows: int = 16
    concat: Concat = "isolated"
    steps: int = 0
    final_learning_rate: float = 0.0
    prompt: str = "Translate {source_lang} to {target_lang}: {source}\n"
    context_prompt: str = "Translate {source} based on the contextual foundation: {context}.\n"
    context_sentences: int = 1
    stage_steps: Table = field(default_factory=dict)  # no setting: the trainer counts them in the data

    def __post_init__(self) -> None:
        for key in dataclasses.fields(self):
            check_value(key.name, key.type, getattr(self, key.name))
        if self.width % self.heads:
            raise ValueError(
                f"the recipe's width ({self.width}) must be a multiple of its heads ({self.heads})"
            )
        if 0 < self.decay_steps <= self.warmup_steps:
            raise ValueError(f"the recipe's decay_steps must be 0 or over warmup_steps ({self.warmup_steps})")
        if self.key_value_heads and self.heads % self.key_value_heads:
            raise ValueError(
                f"the recipe's heads ({self.heads}) must be a multiple of "
                f"its key_value_heads ({self.key_value_heads})"
            )
        _ = self.scheduled, self.prompts  # each checks its own keys

    @cached_property
    def scheduled(self) -> list[Stage]:
        """The stages in order; none for an encoder-decoder."""
        return scheduled_stages(self)

    @property
    def prompts(self) -> Prompts:
        return Prompts(self.prompt, self.context_prompt, self.context_sentences)

    def check_all_apply(self) -> None:
        """Refuse a setting that this recipe's kind of model would ignore."""
        kind = "with stages, for a causal model" if self.stages else "without stages, for an encoder-decoder"
        defaults = Recipe()
        for key in _FOR_ENCODER_DECODERS if self.stages else _FOR_CAUSAL_MODELS:
            if getattr(self, key) != getattr(defaults, key):
                raise ValueError(f"{key} does nothing in a recipe {kind}: leave it out")

    def check_ends(self, validated: bool) -> None:
        """For an encoder-decoder. A causal model's run ends with its stages."""
        if not (self.max_steps or self.max_epochs or (self.patience and validated)):
            raise ValueError(
                "nothing would end this run: set max_steps, or give --valid to a recipe with patience"
            )

    @classmethod
    def load(cls, name_or_path: str | Path, settings: Iterable[str] = (), **overrides: Any) -> Self:
        """A shipped recipe or a file, changed by `key=value` settings and then by `overrides`."""
        values = merged(read(str(name_or_path)), *map(parse_setting, settings), overrides)
        check_keys(
            "a recipe", values, [key.name for key in dataclasses.fields(cls) if key.name != "stage_steps"]
        )
        return cls(**values)

    def learning_rate_at(self, step: int) -> float:
        """For the step with this number, counted from 1."""
        for stage in self.scheduled if self.stage_steps else ():
            if step <= (steps := self.stage_steps.get(stage.name, 0)):
                return stage.learning_rate_at(step, steps)
            step -= steps
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        if self.decay_steps:
            end = max(self.decay_steps, self.max_steps)
            return self.learning_rate * max((end - step) / (end - self.warmup_steps), 0.01)
        return self.learning_rate * math.sqrt(max(self.warmup_steps, 1) / step)
