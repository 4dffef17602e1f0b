"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    import torch


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, self.value)


Data = Annotated[Path, Argument(help="A folder made by `cfe prepare`.")]
Documents = Annotated[Path | None, Option(metavar="FILE", help="The name of each line's document.")]
Encoding = Annotated[str, Option(help="Of the text that is read, such as cp1252 or utf-16.")]
DeviceMap = Annotated[str | None, Option(help="As in transformers: auto, cpu, cuda:1 and so on.")]
SourceLang = Annotated[str | None, Option(help="The source language: a tokenizer's tag, or a prompt's word.")]
TargetLang = Annotated[str | None, Option(help="The target language, likewise.")]
