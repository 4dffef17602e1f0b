"""From files of text to a token store."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from cfe_core.data.corpus import STANDARD_INPUT, check_read_once
from cfe_core.data.entries import Corpus, Entry, chunks, read_entries, repeatable, sampled
from cfe_core.data.filtering import Drops, Filter
from cfe_core.data.pair_files import Layout, Quoting
from cfe_core.data.pretrained import model_folder
from cfe_core.data.scores import SCORES
from cfe_core.data.splitting import composed
from cfe_core.data.staging import check_unlocked, locked
from cfe_core.data.store import Chunk, Kind, Store, holds_scores, own_entries
from cfe_core.data.subwords import PASSAGE, check_size
from cfe_core.data.tokenizing import kept, tokenized
from cfe_core.data.vocabulary import SOURCE_TAG, Vocabulary
from cfe_core.progress import progress

# A vocabulary is learnt from a sample of at most this many pairs, and about this many characters.
VOCABULARY_PAIRS, VOCABULARY_CHARACTERS = 500_000, 200_000_000
TRAINABLE = Filter()

Files = Sequence[str | Path]


@dataclass(frozen=True)
class Prepared:
    store: Store
    drops: Drops

    @property
    def dropped(self) -> Counter[str]:
        """Pairs, by reason."""
        return self.drops.counts

    def __str__(self) -> str:
        return "\n".join([str(self.store), *self.drops.reasons()])


def prepare(
    sources: Files,
    targets: Files,
    out: str | Path,
    *,
    pairs: Files = (),
    texts: Files = (),
    documents: Files = (),
    encoding: str = "utf-8",
    fields: Sequence[str] | None = None,
    quoting: Quoting | None = None,
    vocab_size: int | None = None,
    tokenizer: str | Path | None = None,
    source_lang: str | None = None,
    target_lang: str | None = None,
    keep: Filter = TRAINABLE,
    sample: int | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> Prepared:
    """Tokenize `sources[i]` with `targets[i]` and then `pairs`, or else plain `texts`, into the store `out`.

    `documents[i]` names the document of each line of corpus `i`. `sample` draws that many pairs at random
    from all the files, before the filter. The order is kept. `fields` and `quoting` are for `pairs`.
    """
    out, corpora = Path(out), _corpora(sources, targets, pairs, texts, documents)
    kind: Kind = "text" if texts else "pairs"
    layout = Layout(fields, (source_lang, target_lang), quoting)
    if (fields or quoting) and not pairs:
        raise ValueError("--fields and --quoting describe a --pairs file: give one, or leave them out")
    if sample is not None and documents and not texts:
        raise ValueError("--sample would tear the documents apart: leave out either it or --documents")
    if keep.max_ratio is not None and texts:
        raise ValueError("--max-ratio compares the sides of a pair, and --text has one: leave it out")
    if (vocab_size is None) == (tokenizer is None):
        raise ValueError("give either --vocab-size, to learn a vocabulary, or --tokenizer, to use one")
    if vocab_size is not None:
        check_size(vocab_size)
    if sample is not None and sample < 1:
        raise ValueError(f"a sample needs at least one pair, got {sample}")
    _check_inputs([file for corpus in corpora for file in corpus.files], out)

    with ExitStack() as stack:
        stack.enter_context(locked(out))
        check_unlocked((out / SCORES).resolve())  # a `cfe score` that starts later sees our lock
        _check_destination(out, overwrite)
        if tokenizer is not None:
            vocabulary = Vocabulary.load(model_folder(tokenizer), source_lang, target_lang)
            layout = replace(layout, languages=vocabulary.languages)
        if vocab_size is None and sample is None:
            entries, count = read_entries(corpora, encoding, layout), None
        else:
            everything = stack.enter_context(repeatable(corpora, encoding, layout, out.resolve().parent))
            available, characters = _measure(everything())
            count = min(available, sample or available)
            if vocab_size is not None:
                wanted = min(VOCABULARY_PAIRS, 1 + VOCABULARY_CHARACTERS * available // (characters + 1))
                lessons = sampled(sampled(everything(), count, available, seed), wanted, count, seed + 1)
                vocabulary = Vocabulary.train(_passages(lessons), vocab_size, source_lang, target_lang)
            entries = sampled(everything(), count, available, seed)
        if kind == "pairs" and vocabulary.source_tags and (language := vocabulary.languages[1]) is not None:
            entries = _tagged(entries, vocabulary.source_tag(language))
        drops = Drops()
        sides = [vocabulary.source, vocabulary.target] if kind == "pairs" else [vocabulary.target]
        passed = kept(tokenized(entries, sides, keep, stack), sides, keep, drops)
        bar = stack.enter_context(progress("prepare", total=count))

        def counted() -> Iterator[Chunk]:
            for read, chunk in passed:
                bar.advance(read, tokens=len(chunk.source.tokens) + len(chunk.target.tokens))
                yield chunk

        return Prepared(Store.write(out, vocabulary, counted(), kind), drops)


def _corpora(sources: Files, targets: Files, pairs: Files, texts: Files, documents: Files) -> list[Corpus]:
    if len(sources) != len(targets):
        raise ValueError(f"each source file needs a target file: got {len(sources)} and {len(targets)}")
    if bool(sources or pairs) == bool(texts):
        raise ValueError(
            "give either pairs (--source and --target, or --pairs) or --text: a folder holds one kind of data"
        )
    corpora = [
        *(Corpus("aligned", files) for files in zip(sources, targets, strict=True)),
        *(Corpus("pairs", (file,)) for file in pairs),
        *(Corpus("text", (file,)) for file in texts),
    ]
    if not documents:
        return corpora
    if len(documents) != len(corpora):
        raise ValueError(f"give --documents once for each of {len(corpora)} corpora; got {len(documents)}")
    return [replace(corpus, documents=names) for corpus, names in zip(corpora, documents, strict=True)]


def _check_inputs(files: Files, out: Path) -> None:
    check_read_once(files)
    if Path.cwd().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the working directory: choose a folder of its own for --out")
    for file in (Path(file) for file in files if str(file) != STANDARD_INPUT):
        file.stat()  # a missing file is named now, and not after those before it have been read
        if file.resolve().is_relative_to(out.resolve()):
            raise ValueError(f"{out} holds the input {file}: choose a folder of its own for --out")


def _check_destination(out: Path, overwrite: bool) -> None:
    """Only a store is ever replaced, and one that took a teacher's hours only when asked."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if (own := own_entries(out)) is None:
        raise ValueError(f"{out} exists and is not prepared data: choose another --out")
    if others := sorted({entry.name for entry in out.iterdir()} - own):
        raise ValueError(
            f"{out} also holds {others[0]}, which would be lost: move it, or choose another --out"
        )
    if holds_scores(out) and not overwrite:
        raise ValueError(f"{out} holds a teacher's scores: choose another --out, or give --overwrite")


def _measure(entries: Iterable[Entry]) -> tuple[int, int]:
    """The entries, and their characters."""
    count = characters = 0
    with progress("read") as bar:
        for chunk in chunks(entries):
            count += len(chunk)
            characters += sum(len(composed(side)) for sides, *_ in chunk for side in sides)
            bar.advance(len(chunk))
    return count, characters


def _passages(entries: Iterable[Entry]) -> Iterator[str]:
    for sides, *_ in entries:
        for text in map(composed, sides):
            yield from (text[at : at + PASSAGE] for at in range(0, len(text), PASSAGE))


def _tagged(entries: Iterable[Entry], tag: str) -> Iterator[Entry]:
    """With the tag before each source that has text, and no tag of its own."""
    for (source, target), file, line, document in entries:
        bare = source.strip() and not SOURCE_TAG.match(source)
        yield (f"{tag} {source}" if bare else source, target), file, line, document
