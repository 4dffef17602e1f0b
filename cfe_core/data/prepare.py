"""From line-aligned text files to a token store."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from cfe_core.data.corpus import read_parallel
from cfe_core.data.store import SCORES, Pair, Store, own_entries
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.progress import progress

CHUNK_PAIRS = 2048
VOCABULARY_PAIRS = 500_000  # a vocabulary is learnt from a sample of at most this many

TextPair = tuple[str, ...]


@dataclass(frozen=True)
class Filter:
    """Which pairs to keep. The defaults drop only what cannot be trained on.

    `max_length` counts every token that the model sees; the other two count those of the text alone.
    """

    min_length: int = 1
    max_length: int = 1024
    max_ratio: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_length <= self.max_length:
            raise ValueError(
                f"expected 1 <= min length <= max length, got {self.min_length}, {self.max_length}"
            )
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise ValueError(f"the largest length ratio must be at least 1, got {self.max_ratio}")

    def objection(self, texts: TextPair, pair: Pair, vocabulary: Vocabulary) -> str | None:
        """Why a pair is dropped, or None."""
        source, target = len(pair.source), len(pair.target)
        short, long = sorted((source - vocabulary.source.framing, target - vocabulary.target.framing))
        if short == 0 or not all(map(str.strip, texts)):
            return "with an empty side"
        if max(source, target) > self.max_length:
            return f"over {self.max_length} tokens"
        if short < self.min_length:
            return f"under {self.min_length} tokens"
        if self.max_ratio is not None and long > self.max_ratio * short:
            return f"with a length ratio over {self.max_ratio:g}"
        return None


TRAINABLE = Filter()


@dataclass(frozen=True)
class Prepared:
    store: Store
    dropped: Counter[str]  # pairs, by reason

    def __str__(self) -> str:
        return f"{self.store}\ndropped {_reasons(self.dropped)}" if self.dropped else str(self.store)


def prepare(
    sources: Sequence[str | Path],
    targets: Sequence[str | Path],
    out: str | Path,
    *,
    vocab_size: int | None = None,
    tokenizer: str | Path | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    keep: Filter = TRAINABLE,
    sample: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Tokenize the pairs of `sources[i]` and `targets[i]` into the store `out`, in their order.

    `sample` draws that many pairs at random from all the files, before the filter.
    """
    if len(sources) != len(targets):
        raise ValueError(f"each source file needs a target file: got {len(sources)} and {len(targets)}")
    if (vocab_size is None) == (tokenizer is None):
        raise ValueError("give either --vocab-size, to learn a vocabulary, or --tokenizer, to use one")
    if sample is not None and sample < 1:
        raise ValueError(f"a sample needs at least one pair, got {sample}")
    _check_destination(Path(out), [Path(file) for file in (*sources, *targets)], overwrite)

    def everything() -> Iterator[TextPair]:
        return chain.from_iterable(map(read_parallel, zip(sources, targets, strict=True)))

    available = sum(1 for _ in everything())  # also finds a bad file before any slow work
    if available == 0:
        raise ValueError(f"there are no lines in {', '.join(map(str, sources))}")
    count = min(available, sample or available)

    def chosen() -> Iterator[TextPair]:
        return _sample(everything(), count, available, seed)

    if vocab_size is not None:
        texts = chain.from_iterable(_sample(chosen(), VOCABULARY_PAIRS, count, seed + 1))
        vocabulary = Vocabulary.train(texts, vocab_size, source_lang, target_lang)
    else:
        vocabulary = Vocabulary.load(str(tokenizer), source_lang, target_lang)
    dropped: Counter[str] = Counter()
    return Prepared(
        Store.write(out, vocabulary, _encode(chosen(), count, vocabulary, keep, dropped)), dropped
    )


def _check_destination(out: Path, inputs: list[Path], overwrite: bool) -> None:
    """Only a store is ever replaced, and one that took a teacher's hours only when asked."""
    if Path.cwd().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the working directory: choose a folder of its own for --out")
    for file in inputs:
        if file.exists() and not file.is_file():
            raise ValueError(f"{file} is not a regular file, and the input is read more than once")
        if file.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{out} holds the input {file}: choose a folder of its own for --out")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (own := own_entries(out)) is None:
        raise ValueError(f"{out} exists and is not prepared data: choose another --out")
    if others := sorted({entry.name for entry in out.iterdir()} - own):
        raise ValueError(
            f"{out} also holds {others[0]}, which would be lost: move it, or choose another --out"
        )
    if (out / SCORES).exists() and not overwrite:
        raise ValueError(f"{out} holds a teacher's scores: choose another --out, or give --overwrite")


def _sample(pairs: Iterable[TextPair], wanted: int, available: int, seed: int) -> Iterator[TextPair]:
    """A uniform sample, in order and in constant memory (Knuth's algorithm S)."""
    generator = random.Random(seed)
    for seen, pair in enumerate(pairs):
        if generator.random() * (available - seen) < wanted:
            wanted -= 1
            yield pair


def _encode(
    pairs: Iterator[TextPair], count: int, vocabulary: Vocabulary, keep: Filter, dropped: Counter[str]
) -> Iterator[list[Pair]]:
    with progress("prepare", total=count) as bar:
        while chunk := list(islice(pairs, CHUNK_PAIRS)):
            sources, targets = zip(*chunk, strict=True)
            encoded = map(Pair, vocabulary.source.encode(sources), vocabulary.target.encode(targets), targets)
            kept = []
            for texts, pair in zip(chunk, encoded, strict=True):
                if objection := keep.objection(texts, pair, vocabulary):
                    dropped[objection] += 1
                else:
                    kept.append(pair)
            bar.advance(len(chunk), tokens=sum(len(pair.source) + len(pair.target) for pair in kept))
            yield kept
    if dropped.total() == count:
        raise ValueError(f"no pair is left: dropped {_reasons(dropped)}")


def _reasons(dropped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common())
