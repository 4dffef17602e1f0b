"""`cfe prepare` given a tokenizer, beside SentencePiece's own encoding; then `cfe train` to its first step.

The text is made up, with a vocabulary as open as a crawl's. A real file over and over would have few
different words, which would flatter us.
"""

import contextlib
import io
import subprocess
import sys
import time
from itertools import chain, islice, product

import numpy as np
import psutil
import pytest
import sentencepiece

from bench.lengths import fitted
from cfe_core.data.corpus import read_lines
from cfe_core.data.store import Store
from cfe_core.data.vocabulary import Vocabulary

PIECES, LESSONS = 16_000, 29_000  # of both vocabularies, and the pairs that they are learnt from
BATCH = 20_000  # lines
POLL = 0.05  # seconds


def made_up(side):
    """Endless sentences of news length. 2.6 million words follow Zipf's law, and the rare ones are long."""
    generator = np.random.default_rng(side)
    parts = list(product("bdfghklmnprstvwz", "aeiou" + "äü" * (side == 0), ["", "n", "r", "s", "ch"]))
    syllables = ["".join(parts[index]) for index in generator.choice(len(parts), 40, replace=False)]
    words = np.array(["".join(x) for n in range(1, 5) for x in product(syllables, repeat=n)], object)
    generator.shuffle(words[40 + 40**2 :])
    odds = ((np.arange(len(words)) + 3.7) ** -1.25).cumsum()
    ends = np.maximum(fitted(BATCH)[side] * 2 // 3, 1).cumsum()
    while True:
        drawn = words[odds.searchsorted(odds[-1] * generator.random(ends[-1]))]
        yield from (" ".join(sentence).capitalize() + "." for sentence in np.split(drawn, ends[:-1]))


def write_corpus(folder, count):
    files = folder / "source", folder / "target"
    for side, file in enumerate(files):
        with file.open("w", encoding="utf-8", newline="\n") as out:
            out.writelines(f"{line}\n" for line in islice(made_up(side), count))
    return files


def learn(files, pieces, folder):
    """The same pieces twice: ours in `folder`, and SentencePiece's own, without its usual NFKC."""
    lessons = list(chain.from_iterable(islice(read_lines(file), LESSONS) for file in files))
    Vocabulary.train(lessons, pieces).save(folder)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lessons),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=pieces,
        byte_fallback=pieces >= 2048,
        character_coverage=0.9999,
        normalization_rule_name="identity",
        pad_id=3,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def encoding_alone(model, files):
    """Seconds inside `encode`, on all the cores, with no reading or writing; and the tokens."""
    seconds = tokens = 0
    for lines in map(read_lines, files):
        while batch := list(islice(lines, BATCH)):
            start = time.perf_counter()
            rows = model.encode(batch, num_threads=len(psutil.Process().cpu_affinity()))
            seconds += time.perf_counter() - start
            tokens += sum(map(len, rows)) + len(rows)
    return seconds, tokens


def command(*arguments, until=lambda: False):
    """Seconds from its launch to its end, or `until`; and the peak of its processes' resident bytes."""
    start, peak = time.perf_counter(), 0
    line = [sys.executable, "-m", "cfe_core.cli", *map(str, arguments)]
    with psutil.Popen(line, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not until():
            with contextlib.suppress(psutil.NoSuchProcess):  # a worker may end at any moment
                everyone = [process, *process.children(recursive=True)]
                peak = max(peak, sum(x.memory_info().rss for x in everyone))
            time.sleep(POLL)
        seconds = time.perf_counter() - start
    assert process.returncode == 0
    return seconds, peak


def test_prepare(benchmark, report, tiny, tmp_path, pairs):
    count, data, log = 500 if tiny else pairs, tmp_path / "data", tmp_path / "run" / "log.jsonl"
    files = write_corpus(tmp_path, count)
    model = learn(files, 300 if tiny else PIECES, tmp_path / "tokenizer")
    options = "--source", files[0], "--target", files[1], "--tokenizer", tmp_path / "tokenizer", "--out", data
    ours, theirs = [], []

    benchmark.pedantic(
        lambda: ours.append(command("prepare", *options)),
        setup=lambda: theirs.append(encoding_alone(model, files)),
        rounds=1 if tiny or count > 1_000_000 else 3,  # a long run evens out its own noise
    )
    store = Store.open(data)
    assert len(store) == count
    assert len(store.source.tokens) + len(store.target.tokens) == pytest.approx(theirs[0][1], rel=0.01)
    first_step, _ = command(
        *("train", "tiny", "--data", data, "--out", log.parent, "--max-steps", 1, "--set", "log_every=1"),
        until=lambda: log.exists() and log.stat().st_size > 0,
    )
    seconds, peaks = zip(*ours, strict=True)
    figures = {
        "ours": np.median(seconds),
        "SentencePiece's encoding alone": np.median([run[0] for run in theirs]),
        "cfe train tiny, to its first step": first_step,
    }
    report("s", {name: float(value) for name, value in figures.items()})
    report("MiB", {"ours": max(peaks) / 2**20})
