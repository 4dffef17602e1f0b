from pathlib import Path
from typing import Annotated

from typer import Option

from cfe_core.cli.options import SourceLang, TargetLang


def prepare(
    out: Annotated[Path, Option(help="The folder to write.")],
    source: Annotated[
        list[Path] | None, Option(metavar="FILE", help="UTF-8 text, a sentence a line. May repeat.")
    ] = None,
    target: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Its translation, line for line. One for each --source."),
    ] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Or plain text, a text a line. May repeat.")
    ] = None,
    documents: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Each line's document. One for each --source or --text."),
    ] = None,
    vocab_size: Annotated[
        int | None, Option(min=5, help="Learn a joint vocabulary of this many pieces.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="Or use that of a model or of other prepared data.")] = None,
    source_lang: SourceLang = None,
    target_lang: TargetLang = None,
    sample: Annotated[int | None, Option(help="Draw this many pairs at random, before filtering.")] = None,
    seed: Annotated[int, Option(help="Of the sample.")] = 0,
    min_length: Annotated[int, Option(help="Drop pairs with a side of fewer tokens.")] = 1,
    max_length: Annotated[
        int | None,
        Option(help="Drop pairs with a side of more tokens.", show_default="1024; none for --text"),
    ] = None,
    max_ratio: Annotated[
        float | None, Option(help="Drop pairs whose lengths differ by a larger factor.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace data that holds a teacher's scores.")
    ] = False,
) -> None:
    """Tokenize pairs, or plain text, for training."""
    from cfe_core.data.prepare import Filter, prepare

    prepared = prepare(
        source or (),
        target or (),
        out,
        texts=text or (),
        documents=documents or (),
        vocab_size=vocab_size,
        tokenizer=tokenizer,
        source_lang=source_lang,
        target_lang=target_lang,
        keep=Filter(min_length, max_length, max_ratio),
        sample=sample,
        seed=seed,
        overwrite=overwrite,
    )
    print(prepared)
