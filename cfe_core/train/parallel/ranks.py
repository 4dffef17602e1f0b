"""This process's place among the ranks, and what they tell each other."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from cfe_core.devices import default_device
from cfe_core.packed import IGNORE
from cfe_core.train.parallel.layout import Layout

Value = TypeVar("Value")
_PATIENCE = timedelta(hours=1)  # ranks wait while one copies a checkpoint, or while stages compile in turn


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def joined(layout: Layout) -> Iterator["Ranks"]:
    """Connects to the processes that `torchrun` started, unless the caller has."""
    connects = world_size() > 1 and not dist.is_initialized()
    if connects:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    try:
        yield Ranks(layout)
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo/transport" in str(error)):
            raise
        reason = re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]
        raise ConnectionError(f"lost another rank ({reason}): the same command resumes the run") from error
    except SystemExit:  # a stop that all have agreed on
        if connects:
            dist.destroy_process_group()
        raise
    if connects:  # not after an error, when this could wait for ranks that are in a collective
        dist.destroy_process_group()


class Ranks:
    """With the default layout there is one rank, and nothing is ever sent."""

    def __init__(self, layout: Layout | None = None) -> None:
        self.layout = layout or Layout()
        self.several = self.layout != Layout()
        self.place = Layout(0, 0, 0, 0)  # this rank's coordinates
        if self.several:
            self.mesh: DeviceMesh = init_device_mesh(
                default_device().type, tuple(self.layout), mesh_dim_names=Layout._fields
            )
            for group in self.mesh.get_all_groups():
                dist.distributed_c10d._set_pg_timeout(_PATIENCE, group)  # they do not inherit it
            self.place = Layout(*self.mesh.get_coordinate() or ())
            # Messages between hosts go around the GPUs, for which they would have to wait. They also fail as
            # soon as a rank has died, where NCCL would wait out the timeout.
            on_gpus = "nccl" in dist.get_backend_config()
            self._hosts = dist.new_group(backend="gloo", timeout=_PATIENCE) if on_gpus else None
        self.leads = not any(self.place)
        self.data = self.place.replicas * self.layout.shards + self.place.shards
        self.ends_pipeline = self.place.pipeline == self.layout.pipeline - 1

    def deal(self, batches: Sequence[Value], load: Callable[[Value], Any]) -> Iterator[Any]:
        """This rank's share. All get equally many, or a collective would hang: the rest have no labels."""
        turns = max(-(-len(batches) // self.layout.data), self.layout.pipeline)
        for number in range(self.data, turns * self.layout.data, self.layout.data):
            batch = load(batches[min(number, len(batches) - 1)])
            if number >= len(batches):
                batch = batch._replace(labels=torch.full_like(batch.labels, IGNORE))
            yield batch

    def add_up(self, totals: dict[str, Tensor]) -> dict[str, Tensor]:
        """Over the batches of all ranks. Those of one tensor-parallel group hold the same totals."""
        if not self.several:
            return totals
        values = torch.stack(list(totals.values())) / self.layout.tensor
        dist.all_reduce(values)
        return dict(zip(totals, values, strict=True))

    def counts(self, x: Tensor) -> bool:
        """Whether this rank is the first of those that hold the same part of a weight."""
        split = set[str]()
        if isinstance(x, DTensor):
            axes = zip(x.device_mesh.mesh_dim_names or (), x.placements, strict=True)
            split = {axis for axis, placement in axes if not placement.is_replicate()}
        return not any(getattr(self.place, axis) for axis in {"replicas", "shards", "tensor"} - split)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It also makes them wait for each other."""
        values = [value] * (dist.get_world_size() if self.several else 1)
        if self.several:
            dist.all_gather_object(values, value, self._hosts)
        return values

    def greatest(self, *numbers: int) -> Sequence[int]:
        """Each number's maximum over the ranks, in one small message."""
        if not self.several:
            return numbers
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(values, dist.ReduceOp.MAX, self._hosts)
        return values.tolist()

    def first(self, work: Callable[[], Value]) -> Value:
        """What `work` gives on the first rank, or its refusal. It starts when all have come, and all wait."""
        self.gather(None)
        try:
            result, error = self.gather((work() if self.leads else None, None))[0]
        except (ValueError, OSError) as refusal:
            self.gather((None, refusal))
            raise
        if error is not None:
            raise error
        return result  # type: ignore[return-value]

    @contextmanager
    def within(self, context: Callable[[], AbstractContextManager[Value]]) -> Iterator[Value]:
        """A context that the first rank enters before any starts the block, and leaves after all end it."""
        with ExitStack() as stack:
            yield self.first(lambda: stack.enter_context(context()))
            self.first(stack.close)
