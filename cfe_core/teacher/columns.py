"""A teacher's scores as two columns of a data set, for other trainers."""

import gc
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from cfe_core.teacher.job import Job, teacher_key
from cfe_core.teacher.labels import LabelReader
from cfe_core.teacher.language_model import DeviceMap, Teacher, loaded
from cfe_core.teacher.origin import tokenizer_digest
from cfe_core.teacher.targets import Scored, Target


def add_scores(
    dataset: Any,
    teacher: Teacher | str | Path,
    tokenizer: PreTrainedTokenizerBase,
    *,
    text_column: str | None = None,
    cache: str | Path | None = None,
    dtype: torch.dtype | None = None,
    device_map: DeviceMap = None,
) -> Any:
    """A copy of a `datasets.Dataset` or a list of dicts, with `teacher_nll` and `groups` as long as `labels`.

    `tokenizer` is the student's, which made the labels. The teacher reads what they spell, or the targets
    as written if `text_column` names them. Padding and language tags get +inf, which leaves them out of the
    hinge. With a `cache` folder, a call that was stopped goes on where it was, and processes that make the
    same call share the work. `dtype` and `device_map` are for a teacher that is given by name.
    """
    reader = LabelReader(tokenizer)
    rows = _Rows(_records(dataset, ["labels", *filter(None, [text_column])]), reader, text_column)
    job = Job(len(rows), rows.target, reader.splitter, tokenizer_digest(reader.splitter))
    with TemporaryDirectory() if cache is None else nullcontext(cache) as parent:
        folder = _run(job, loaded(teacher, dtype, device_map), Path(parent))
        columns = rows.columns(job.results(folder))
    if not isinstance(teacher, Teacher):  # the student is about to need its memory
        gc.collect()
        torch.cuda.empty_cache()
    return _with_columns(dataset, columns, rows.offsets)


def _run(job: Job, teacher: Teacher, parent: Path) -> Path:
    job.check_lengths(teacher, "row", 0, "truncate the labels, or filter the row out")
    folder = parent / teacher_key(teacher.origin())
    job.finish(teacher, folder)
    return folder


class _Rows:
    """The labels end to end, and each row's `Reading`: a fraction of the memory that lists would take."""

    def __init__(self, records: Iterable[Mapping[str, Any]], reader: LabelReader, column: str | None) -> None:
        self.offsets, self._labels = array("q", [0]), array("i")
        self._firsts, self._stops = array("q"), array("q")
        self._texts: list[str] = []
        self._unscored: dict[int, list[int]] = {}
        for number, record in enumerate(records):
            try:
                labels = _integers(record.get("labels"))
                if column is not None and not isinstance(record.get(column), str):
                    raise ValueError(f"{column} must be a string; got {type(record.get(column)).__name__}")
                target, first, unscored = reader.read(labels, None if column is None else record[column])
            except ValueError as error:
                raise ValueError(f"row {number:,}: {error}") from None
            self._texts.append(target.text)
            self._firsts.append(self.offsets[-1] + first)
            self._stops.append(self._firsts[-1] + len(target.ids))
            self._labels.extend(labels)
            self.offsets.append(len(self._labels))
            if unscored:
                self._unscored[number] = unscored

    def __len__(self) -> int:
        return len(self._texts)

    def target(self, row: int) -> Target:
        return Target(self._texts[row], tuple(self._labels[self._firsts[row] : self._stops[row]]))

    def columns(self, results: Iterable[tuple[int, Scored]]) -> dict[str, np.ndarray]:
        nll, groups = np.full(len(self._labels), np.inf, np.float32), np.ones(len(self._labels), np.int32)
        for row, (values, starts) in results:
            if unscored := self._unscored.get(row):
                numbers = starts.cumsum()
                values = np.where(np.isin(numbers, numbers[unscored]), np.inf, values)
            first, (begin, end) = self._firsts[row], self.offsets[row : row + 2]
            stop = min(first + len(values), end)  # the row may have no end token
            nll[first:stop], groups[first:stop] = values[: stop - first], starts[: stop - first]
            groups[begin:end] = groups[begin:end].cumsum() - 1
        return {"teacher_nll": nll, "groups": groups}


def _integers(labels: Any) -> list[int]:
    values = np.asarray(labels)
    if values.ndim != 1 or (len(values) and values.dtype.kind not in "iu"):
        raise ValueError(f"labels must be a list of the student's token ids; got {str(labels)[:40]}")
    return values.tolist()


def _records(dataset: Any, names: list[str]) -> Iterator[Mapping[str, Any]]:
    if isinstance(dataset, Sequence) and all(isinstance(row, Mapping) for row in dataset):
        return iter(dataset)
    if not hasattr(dataset, "add_column") or not hasattr(dataset, "__len__"):
        raise ValueError(
            f"add_scores takes a datasets.Dataset or a list of dicts; got {type(dataset).__name__}: "
            "give one split, and not a stream"
        )
    if missing := [name for name in names if name not in dataset.column_names]:
        raise ValueError(f"the data set has no column {missing[0]}, only {', '.join(dataset.column_names)}")
    return iter(dataset.with_format(None).select_columns(names))


def _with_columns(dataset: Any, columns: dict[str, np.ndarray], offsets: Sequence[int]) -> Any:
    if isinstance(dataset, Sequence):
        return [
            {**row, **{name: values[begin:end].tolist() for name, values in columns.items()}}
            for row, (begin, end) in zip(dataset, pairwise(offsets), strict=True)
        ]
    import pyarrow  # type: ignore[import-untyped]  # comes with `datasets`

    dataset = dataset.remove_columns([name for name in columns if name in dataset.column_names])
    for name, values in columns.items():
        dataset = dataset.add_column(name, pyarrow.LargeListArray.from_arrays(np.asarray(offsets), values))
    return dataset
