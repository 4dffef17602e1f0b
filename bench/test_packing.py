"""`pack` on sentence pairs, beside TRL and seqpacker: the time, and the share of the rows that is filled."""

import functools
import importlib.util

import numpy as np
import psutil

import cfe_core as cfe
from bench.peers import Unavailable

# Its tightest and fastest, on one thread and on all; the one that mixes; and the fastest of all.
STRATEGIES = {
    "obfd": "best fit",
    "obfdp": "parallel best fit",
    "ffs": "shuffled first fit",
    "nf": "next fit",
}


def trl(pairs, capacity):
    """It packs tokens, not lengths, so it gets the narrowest tokens, in memory, and nothing to hash."""
    import datasets
    import pyarrow
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.append(0, pairs.cumsum()).astype(np.int32)
    tokens = pyarrow.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = datasets.Dataset(pyarrow.table({"input_ids": tokens}), fingerprint="pairs")
    # Its default batches of 1,000 are no faster, and fill less. Processes pay only on large inputs.
    processes = len(psutil.Process().cpu_affinity()) if len(pairs) >= 100_000 else None
    options = {"batch_size": None, "num_proc": processes, "new_fingerprint": "packed"}
    return lambda: pack_dataset(dataset, capacity, "bfd", options)


def seqpacker(pairs, capacity, strategy):
    if not importlib.util.find_spec("seqpacker"):
        raise Unavailable("not installed: it has no wheel for Python 3.11 to 3.13, and builds with Rust")
    from seqpacker import Packer

    packer = Packer(capacity, strategy, seed=0)
    return lambda: packer.pack_flat(pairs)  # arrays, as ours keeps


def rows_of(name, result, pairs):
    """The lengths in each row."""
    if name.startswith("TRL"):
        return result.data["seq_lengths"].to_pylist()
    return [pairs[row] for row in (np.split(*result) if name.startswith("seqpacker") else result)]


def test_pack(race, report, lengths, tiny, packing):
    count, capacity = packing
    pairs = lengths(200 if tiny else count)[:2].sum(0)
    fills = {}

    def agrees(name, result, ours=None):
        rows = rows_of(name, result, pairs)
        fills[name] = 100 * int(pairs.sum()) / (len(rows) * capacity)
        complete = np.array_equal(np.sort(np.concatenate(rows)), np.sort(pairs))
        return complete and max(map(np.sum, rows)) <= capacity

    ours = functools.partial(cfe.pack, pairs, capacity)
    assert agrees("ours", ours())
    rivals = {
        "ours, as Python lists": lambda: lambda: list(ours()),
        "TRL, best fit": functools.partial(trl, pairs, capacity),
    } | {
        f"seqpacker, {name}": functools.partial(seqpacker, pairs, capacity, strategy)
        for strategy, name in STRATEGIES.items()
    }
    race(lambda: ours, rivals, agrees)
    report("%", fills)
