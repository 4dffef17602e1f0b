"""Loading from a hub name or a folder, never running code that came with it.

torch and the `Auto` classes are imported on use: they take seconds, and preparing data may need neither.
"""

from __future__ import annotations

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import transformers
from safetensors import SafetensorError

from cfe_core.data.manifest import read_json

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def model_folder(name_or_path: str | Path) -> str | Path:
    """A run's folder stands for its best model or, before the first validation, its latest."""
    saved = (Path(name_or_path) / name for name in ("", "best", "last"))
    return next((folder for folder in saved if (folder / "config.json").is_file()), name_or_path)


def load_tokenizer(name_or_path: str | Path) -> PreTrainedTokenizerBase:
    """Given a model without tokenizer files, `transformers` makes up a tokenizer that knows no text."""
    tokenizer = _load(_tokenizer_class(Path(name_or_path)), "a tokenizer", name_or_path)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # some classes supply a "▁"
        raise ValueError(f"cannot load a tokenizer from {name_or_path}: it has no tokenizer files")
    return tokenizer


def load_config(name_or_path: str | Path, what: str = "a model") -> PreTrainedConfig:
    return _load(transformers.AutoConfig, what, name_or_path)


def load_model(auto_class: Any, what: str, name_or_path: str | Path, **options: Any) -> PreTrainedModel:
    """A model with all its weights: `transformers` would fill missing ones at random, with a warning."""
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(auto_class, what, name_or_path, **reporting, **options)
    if report["mismatched_keys"]:
        key, found, expected = min(report["mismatched_keys"])
        raise ValueError(
            f"{key} in {name_or_path} has the shape {list(found)}, and its config says {list(expected)}: "
            "fetch the model again"
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name_or_path} is not {what}: it lacks {len(missing)} weights, such as {missing[0]}"
        )
    return model


def load_placed(
    auto_class: Any, what: str, name_or_path: str | Path, dtype: torch.dtype, device_map: str | None
) -> PreTrainedModel:
    """For inference: where `device_map` says, or else on the best device."""
    from cfe_core.devices import default_device

    if device_map is None:
        return load_model(auto_class, what, name_or_path, dtype=dtype).to(default_device())
    check_device_map(device_map)
    return load_model(auto_class, what, name_or_path, dtype=dtype, device_map=device_map)


def check_device_map(device_map: object) -> None:
    import torch

    if device_map is not None and find_spec("accelerate") is None:
        raise ValueError("--device-map needs accelerate: pip install accelerate")
    if str(device_map).startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"--device-map {device_map} needs a GPU, and torch sees none")


def _tokenizer_class(folder: Path) -> Any:
    """`AutoTokenizer` has no choice to make where there is no model, and the files name the generic class."""
    with suppress(ValueError, OSError):
        (name,) = read_json(folder / "tokenizer_config.json", "tokenizer_class")
        if name == "TokenizersBackend" and not (folder / "config.json").exists():
            return transformers.TokenizersBackend
    return transformers.AutoTokenizer


def _load(auto_class: Any, what: str, name_or_path: str | Path, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(str(name_or_path), trust_remote_code=False, **options)
    except (UnpicklingError, EOFError) as error:  # torch's own message advises running the code
        raise ValueError(
            f"the weights of {name_or_path} are damaged, or hold code: fetch them again"
        ) from error
    # TypeError: a file is missing. ImportError: a package is. RuntimeError: pickled weights are cut short.
    except (OSError, ValueError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        reason = str(error).strip().partition("\n")[0]
        absent = "" if Path(name_or_path).is_dir() else " (not a folder here)"
        raise ValueError(f"cannot load {what} from {name_or_path}{absent}: {reason}") from error
