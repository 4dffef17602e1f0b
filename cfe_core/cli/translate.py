import sys
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import Precision, SourceLang, TargetLang


def translate(
    model: Annotated[str, Argument(help="A run's folder, a model folder or a hub name.")],
    beam: Annotated[int | None, Option(min=1, show_default="the model's own")] = None,
    length_penalty: Annotated[float | None, Option(show_default="the model's own")] = None,
    source_lang: SourceLang = None,
    target_lang: TargetLang = None,
    dtype: Annotated[Precision, Option()] = Precision.float32,
) -> None:
    """Translate standard input to standard output, line for line."""
    from cfe_core.data.corpus import decode_lines
    from cfe_core.evaluate.decoding import load_translator, translate

    translator, vocabulary = load_translator(model, source_lang, target_lang, dtype=dtype.dtype)
    lines = list(decode_lines(sys.stdin.buffer, "standard input"))
    for line in translate(translator, vocabulary, lines, beam=beam, length_penalty=length_penalty):
        print(line)
