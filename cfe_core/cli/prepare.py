from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from cfe_core.cli.options import Encoding, SourceLang, TargetLang


class Quoting(StrEnum):
    none = "none"
    spreadsheet = "spreadsheet"


def prepare(
    out: Annotated[Path, Option(help="The folder to write.")],
    source: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A sentence a line. May repeat.")
    ] = None,
    target: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Its translation, line for line. One for each --source."),
    ] = None,
    pairs: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Or both in one file: TSV or JSON Lines. May repeat.")
    ] = None,
    text: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Or texts, one a line, plain or JSON. May repeat.")
    ] = None,
    documents: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Each line's document. One for each --source, --pairs or --text."),
    ] = None,
    encoding: Encoding = "utf-8",
    fields: Annotated[
        str | None, Option(metavar="SOURCE,TARGET", help="Their keys or columns in --pairs: de,en or 2,3.")
    ] = None,
    quoting: Annotated[
        Quoting | None, Option(help="Of a TSV file.", show_default="none, unless the file looks quoted")
    ] = None,
    vocab_size: Annotated[int | None, Option(help="Learn a joint vocabulary of this many pieces.")] = None,
    tokenizer: Annotated[str | None, Option(help="Or use that of a model, a run or other data.")] = None,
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
    """Tokenize pairs, or plain text, for training. Any FILE may be gzipped, or - for standard input."""
    from cfe_core.data.prepare import Filter, prepare

    prepared = prepare(
        source or (),
        target or (),
        out,
        pairs=pairs or (),
        texts=text or (),
        documents=documents or (),
        encoding=encoding,
        fields=None if fields is None else [field.strip() for field in fields.split(",")],
        quoting=None if quoting is None else quoting.value,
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
