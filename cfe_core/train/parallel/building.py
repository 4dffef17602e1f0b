"""A causal model from its config to this rank's weights and back to a folder, never whole on the way."""

import functools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

from cfe_core.hf import patch
from cfe_core.hf.causal import FAMILIES
from cfe_core.train.parallel import storage
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.parallel.sharding import split


def skeleton(config: Any, ranks: Ranks, dtype: torch.dtype, **loss: Any) -> Any:
    """This rank's part of a patched model, on the meta device. `dtype` is that of the products."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    split(patch(model, **loss), ranks, dtype)
    return model


def allocate(model: Any, device: torch.device) -> None:
    """Gives a skeleton memory, and the buffers that no checkpoint holds, such as the rotary frequencies."""
    model.to_empty(device=device)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    for module in model.modules():
        if list(module.buffers(recurse=False)):
            model._init_weights(module)


def draw_weights(model: Any, seed: int) -> None:
    """A new Llama's. Each follows from the seed and its name, so every layout gets the same model."""
    for name, x in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        spread = model.config.initializer_range
        drawn = torch.normal(0, spread, x.shape, generator=generator) if x.dim() > 1 else torch.ones(x.shape)
        storage.fill(x, drawn)


def weight_files(name_or_path: str | Path) -> list[Path]:
    def find(name: str) -> Path | None:
        found = cached_file(str(name_or_path), name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    index = find(storage.index_of("model"))
    files = [find(name) for name in (storage.files_in(index) if index else ["model.safetensors"])]
    if None in files:
        raise ValueError(
            f"{name_or_path} lacks its weights as safetensors: load it with transformers, and save it again"
        )
    return list(filter(None, files))


def load_weights(model: Any, files: list[Path]) -> None:
    weights, prefix = dict(model.named_parameters()), model.base_model_prefix
    # Some checkpoints name the backbone's weights without its prefix.
    storage.read(files, weights, lambda key: key if key in weights else f"{prefix}.{key}")


def checksum(model: Any, ranks: Ranks) -> int:
    """The sum of the weights' bits as integers, which neither their order nor the layout can change."""
    own = (x for x in model.parameters() if x.requires_grad and ranks.counts(x))
    total = sum(int(storage.local(x).view(torch.int32).sum()) for x in own)
    return sum(ranks.gather(total)) % (1 << 64)


def export(model: Any, weights: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """A folder that `transformers` loads. FSDP may have gathered some of the model's own parameters."""
    if not ranks.layout.splits_model:
        ranks.first(lambda: model.save_pretrained(folder))
        return
    storage.write(folder, "model", weights, ranks)
    model.config.architectures = [FAMILIES[model.config.model_type]]
    for config in (model.config, model.generation_config):
        ranks.first(functools.partial(config.save_pretrained, folder))
