"""Loading from a hub name or a folder, never running code that came with it."""

from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from cfe_core.devices import default_device


def model_folder(name_or_path: str | Path) -> str | Path:
    """A run's folder stands for its best model or, before the first validation, its latest."""
    saved = (Path(name_or_path) / name for name in ("", "best", "last"))
    return next((folder for folder in saved if (folder / "config.json").is_file()), name_or_path)


def load_tokenizer(name_or_path: str | Path) -> PreTrainedTokenizerBase:
    """Given a model without tokenizer files, `transformers` makes up a tokenizer that knows no text."""
    tokenizer = _load(AutoTokenizer, "a tokenizer", name_or_path)
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # some classes supply a "▁"
        raise ValueError(f"cannot load a tokenizer from {name_or_path}: it has no tokenizer files")
    return tokenizer


def load_config(name_or_path: str | Path, what: str = "a model") -> PreTrainedConfig:
    return _load(AutoConfig, what, name_or_path)


def load_model(auto_class: Any, what: str, name_or_path: str | Path, **options: Any) -> PreTrainedModel:
    """A model with all its weights: `transformers` would fill missing ones at random, with a warning."""
    reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(auto_class, what, name_or_path, **reporting, **options)
    for key, found, expected in sorted(report["mismatched_keys"]):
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
    if device_map is None:
        return load_model(auto_class, what, name_or_path, dtype=dtype).to(default_device())
    check_device_map(device_map)
    return load_model(auto_class, what, name_or_path, dtype=dtype, device_map=device_map)


def check_device_map(device_map: object) -> None:
    if device_map is not None and find_spec("accelerate") is None:
        raise ValueError("--device-map needs accelerate: pip install accelerate")
    if str(device_map).startswith("cuda") and not torch.cuda.is_available():
        raise ValueError(f"--device-map {device_map} needs a GPU, and torch sees none")


def _load(auto_class: Any, what: str, name_or_path: str | Path, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(str(name_or_path), trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except (UnpicklingError, EOFError) as error:  # torch's own message advises running the code
        raise ValueError(
            f"the weights of {name_or_path} are damaged, or hold code: fetch them again"
        ) from error
    # TypeError: a file is missing. ImportError: a package is. RuntimeError: pickled weights are cut short.
    except (OSError, ValueError, TypeError, ImportError, RuntimeError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        absent = "" if Path(name_or_path).is_dir() else " (not a folder here)"
        raise ValueError(f"cannot load {what} from {name_or_path}{absent}: {reason}") from error
