"""How the ranks divide the work, and which divisions cannot work."""

from typing import Any, NamedTuple

from cfe_core.train.recipe import Recipe


class Layout(NamedTuple):
    """The axes of the device mesh. The last varies fastest, so tensor parallelism stays within a machine."""

    pipeline: int = 1
    replicas: int = 1  # each sums its own batches' gradients, and they add them up once a step
    shards: int = 1  # likewise, but each keeps only its share of the weights and moments
    tensor: int = 1

    @staticmethod
    def of(recipe: Recipe, ranks: int) -> "Layout":
        """The ranks that the recipe leaves over become replicas or, with `shards = 0`, shards."""
        model = recipe.pipeline_parallel * recipe.tensor_parallel
        shards = recipe.shards or max(ranks // model, 1)
        if ranks % (model * shards):
            raise ValueError(
                f"pipeline_parallel × shards × tensor_parallel is {recipe.pipeline_parallel} × {shards} × "
                f"{recipe.tensor_parallel}, which does not divide this run's {ranks} "
                f"rank{'s' * (ranks > 1)}: start it with torchrun on a multiple, or --set them"
            )
        return Layout(recipe.pipeline_parallel, ranks // (model * shards), shards, recipe.tensor_parallel)

    @property
    def data(self) -> int:
        """How many batches are at work at once."""
        return self.replicas * self.shards

    @property
    def splits_model(self) -> bool:
        return self.pipeline * self.shards * self.tensor > 1

    def check(self, config: Any, batches: int) -> None:
        """For a causal model's config, or None for an encoder-decoder, and the fewest batches in any step."""
        if batches < (needed := self.data * self.pipeline):
            raise ValueError(
                f"a step has {batches} batch{'es' * (batches > 1)}, and {self.data} data-parallel ranks × "
                f"{self.pipeline} pipeline stages need {needed}: raise accumulate, with smaller batches if "
                "the step is to stay the same"
            )
        if not self.splits_model:
            return
        if config is None:
            raise ValueError(
                "an encoder-decoder trains on replicas only: leave out the other kinds of parallelism"
            )
        if self.tensor * self.pipeline > 1 and config.model_type == "gpt2":
            raise ValueError("GPT-2 has neither tensor nor pipeline parallelism: use shards")
        if self.tensor > 1:
            self._check_tensor(config)
        if self.pipeline > 1 and config.tie_word_embeddings:
            raise ValueError(
                "tied embeddings cannot be on two pipeline stages: use shards or tensor_parallel"
            )
        if self.pipeline > 1 and self.pipeline > config.num_hidden_layers:
            raise ValueError(
                f"pipeline_parallel is {self.pipeline}, and the model has {config.num_hidden_layers} layers"
            )

    def _check_tensor(self, config: Any) -> None:
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if (size := getattr(config, name)) % self.tensor:
                raise ValueError(f"tensor_parallel ({self.tensor}) must divide the model's {name} ({size})")
        if getattr(config, "final_logit_softcapping", None):
            raise ValueError("a sharded vocabulary has no final_logit_softcapping: use shards")
