"""Telling teachers apart by their content: a name may come to mean other weights, and a folder may move."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils import cached_file

from cfe_core.data.splitting import Splitter
from cfe_core.data.vocabulary import Side, Vocabulary


def checkpoint_digest(name_or_path: str | Path) -> str | None:
    """Of a model's config and weights as files. None if they are not on this machine: nothing is fetched."""
    try:
        config = Path(cached_file(str(name_or_path), "config.json", local_files_only=True))
    except (OSError, ValueError, TypeError):  # TypeError: a folder without a config gives None
        return None
    folder = config.parent
    weights = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not weights:
        return None
    with ThreadPoolExecutor() as pool:
        parts = pool.map(_file_digest, [config, *weights, *sorted(folder.glob("adapter_*.*"))])
        return hashlib.sha256(b"".join(parts)).hexdigest()


def _file_digest(file: Path) -> bytes:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").digest()


def model_digest(model: PreTrainedModel) -> str:
    """The same for a model in memory. It never equals that of a checkpoint."""
    digest = hashlib.sha256(model.config.to_json_string().encode())
    for name, value in model.state_dict().items():
        if value.is_meta:
            raise ValueError(f"the teacher's {name} is offloaded: load it with Teacher.load(device_map=...)")
        digest.update(name.encode())
        digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def tokenizer_digest(splitter: Splitter) -> str:
    """Of how a tokenizer splits text. Unlike `Vocabulary.wrap`, this leaves the tokenizer as it is."""
    side = Side(splitter, (), (), splitter.tokenizer.get_vocab())
    return Vocabulary(splitter.tokenizer, side, side, 0, {}).fingerprint
