"""Named tensors in safetensors files, whole whatever the layout that wrote them or will read them.

A rank holds one file's tensors at most, and reads only its own slices.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from cfe_core.data.manifest import read_json, write_json
from cfe_core.train.parallel.ranks import Ranks

_FILE_BYTES = 2 << 30


def local(x: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return x.detach().to_local() if isinstance(x, DTensor) else x.detach()  # type: ignore[attr-defined]


def index_of(stem: str) -> str:
    return f"{stem}.safetensors.index.json"


@torch.no_grad()
def write(folder: Path, stem: str, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Files and an index, as `transformers` lays them out. The ranks of each stage take turns to write."""
    files, used = [list[str]()], 0
    for name, x in tensors.items():
        size = x.numel() * x.element_size()
        if used and used + size > _FILE_BYTES:
            files, used = [*files, []], 0
        files[-1].append(name)
        used += size
    writers = ranks.layout.data * ranks.layout.tensor
    writer = ranks.data * ranks.layout.tensor + ranks.place.tensor
    places = {}
    for number, names in enumerate(files):
        file, whole = f"{stem}-{ranks.place.pipeline:02}-{number:03}.safetensors", {}
        for name in names:
            x = tensors[name]
            x = x.full_tensor() if isinstance(x, DTensor) else x
            if number % writers == writer:
                whole[name], places[name] = x.detach().cpu().contiguous(), file
        if whole:
            save_file(whole, folder / file, {"format": "pt"})
    everywhere = {name: file for found in ranks.gather(places) for name, file in found.items()}
    ranks.first(lambda: write_json(folder / index_of(stem), metadata={}, weight_map=everywhere))


def files_in(index: Path) -> list[str]:
    return sorted(set(read_json(index, "weight_map")[0].values()))


@torch.no_grad()
def fill(x: Tensor, whole: Any) -> None:
    """Copies this rank's slice of anything that can be sliced like x."""
    sizes, starts = x.shape, (0,) * x.dim()
    if isinstance(x, DTensor):
        sizes, starts = compute_local_shape_and_global_offset(x.shape, x.device_mesh, x.placements)  # type: ignore[assignment]
    if all(sizes):
        local(x).copy_(whole[tuple(slice(start, start + n) for start, n in zip(starts, sizes, strict=True))])


@contextmanager
def opened(file: Path) -> Iterator[Any]:
    """Its pages count as this process's memory for as long as it is open."""
    try:
        with safe_open(file, "pt") as stored:
            yield stored
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged: {error}") from error


def read(files: list[Path], tensors: Mapping[str, Tensor], rename: Callable[[str], str] = str) -> None:
    """Fills every tensor from the stored one whose name `rename` turns into its own."""
    missing = dict(tensors)
    for file in files:
        with opened(file) as stored:
            for key in filter(lambda key: rename(key) in missing, stored.keys()):
                x, whole = missing.pop(rename(key)), stored.get_slice(key)
                if whole.get_shape() != list(x.shape):
                    raise ValueError(f"{file} has {key} as {whole.get_shape()}, not {list(x.shape)}")
                fill(x, whole if x.dim() else stored.get_tensor(key))
    if missing:
        raise ValueError(f"{files[0].parent} lacks {len(missing)} tensors, such as {min(missing)}")
