"""The mean of several models' weights, taken one tensor at a time."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from cfe_core.data.manifest import read_json, write_json
from cfe_core.data.pretrained import load_config, load_tokenizer
from cfe_core.data.staging import locked, staged
from cfe_core.train.parallel.building import weight_files
from cfe_core.train.parallel.storage import opened
from cfe_core.train.run import LABEL, checkpoints

_DESCRIPTIONS = (".json", ".txt", ".model", ".spm", ".jinja")  # configs, tokenizers, prompts and indices
# Parts of the names of config keys that do not change what the weights compute.
_INCIDENTAL = ("drop", "dtype", "use_cache", "_name_or_path", "transformers_version", "architectures")
_BLOCK = 1 << 20  # elements that are summed at once, in float64


def average(runs_or_models: Sequence[str | Path], out: str | Path, *, last: int = 0) -> list[Path]:
    """Writes the mean model to `out`, with the last model's tokenizer and settings. Returns the models.

    A run stands for the checkpoints that it has kept, or for the `last` of them.
    """
    models, out = [model for path in runs_or_models for model in _models(Path(path), last)], Path(out)
    if len(models) < 2:
        raise ValueError(f"an average needs two models or more; got {', '.join(map(str, models)) or 'none'}")
    files = [_files_by_tensor(model) for model in models]
    wanted = _description(models[-1], files[-1])
    for model, own in zip(models[:-1], files, strict=False):
        found = _description(model, own)
        if key := next((key for key in wanted | found if wanted.get(key) != found.get(key)), None):
            values = "" if key == "tokenizer" else f" ({found.get(key)} and {wanted.get(key)})"
            raise ValueError(f"{model} and {models[-1]} differ in {key}{values}: average one run's models")
    with locked(out):
        _check_replaceable(out)
        with staged(out) as folder:
            for file in models[-1].iterdir():
                if file.suffix in _DESCRIPTIONS:
                    shutil.copyfile(file, folder / file.name)
            for file in dict.fromkeys(files[-1].values()):
                names = [name for name in files[-1] if files[-1][name] == file]
                means = {name: _mean(name, [own[name] for own in files]) for name in names}
                save_file(means, folder / file.name, {"format": "pt"})
                del means  # before the next file's are made
            written = sorted(x.name for x in folder.iterdir())
            write_json(folder / LABEL, averaged=list(map(str, models)), files=written)
    return models


def _models(path: Path, last: int) -> list[Path]:
    if (path / "config.json").is_file():
        return [path]
    if not (path / "last").is_dir():
        raise ValueError(f"{path} is neither a model's folder nor a run's")
    if len(kept := checkpoints(path)) < max(last, 1):
        raise ValueError(
            f"{path} has kept {len(kept)} checkpoints: train with --set keep_checkpoints={last or 5}, "
            f"or name models such as {path / 'last'}"
        )
    return kept[-last:]


def _check_replaceable(out: Path) -> None:
    try:
        own = {LABEL, *read_json(out / LABEL, "averaged", "files")[1]}
    except (ValueError, OSError):
        own = set()
    if out.exists() and (not out.is_dir() or {x.name for x in out.iterdir()} - own):
        raise ValueError(f"{out} holds something other than an earlier average: choose another --out")


def _files_by_tensor(model: Path) -> dict[str, Path]:
    """Tied weights are stored once, and so stay tied."""
    files: dict[str, Path] = {}
    for file in weight_files(model):
        with opened(file) as stored:
            files |= dict.fromkeys(stored.keys(), file)
    return files


def _description(model: Path, files: dict[str, Path]) -> dict[str, Any]:
    """All in which models must agree."""
    config, tokenizer = load_config(model).to_dict(), load_tokenizer(model)
    description = {key: x for key, x in config.items() if not any(part in key for part in _INCIDENTAL)}
    description["tokenizer"] = tokenizer.get_vocab(), getattr(tokenizer, "target_encoder", None)
    for file in dict.fromkeys(files.values()):
        with opened(file) as stored:
            description |= {
                f"the shape of {x}": stored.get_slice(x).get_shape() for x in files if files[x] == file
            }
    return description


def _mean(name: str, files: list[Path]) -> Tensor:
    with opened(files[-1]) as stored:
        mean = stored.get_tensor(name).clone()
    if not mean.is_floating_point():
        return mean
    for number, block in enumerate(mean.view(-1).split(_BLOCK)):
        total = torch.zeros_like(block, dtype=torch.float64)
        for file in files:
            with opened(file) as stored:
                total += stored.get_tensor(name).view(-1)[number * _BLOCK :][: len(block)]
            if total.isnan().any():  # some models mask a token with a bias of -inf
                raise ValueError(f"{file} has NaN in {name}: leave that model out")
        block.copy_(total.div_(len(files)))
    return mean
