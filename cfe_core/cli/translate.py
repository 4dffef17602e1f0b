import sys
from enum import StrEnum
from functools import partial
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import Documents, Precision, SourceLang, TargetLang


class Template(StrEnum):
    sentence = "sentence"
    context = "context"
    document = "document"


def translate(
    model: Annotated[str, Argument(help="A run's folder, a model folder or a hub name.")],
    beam: Annotated[int | None, Option(min=1, show_default="the model's own")] = None,
    length_penalty: Annotated[float | None, Option(show_default="the model's own")] = None,
    source_lang: SourceLang = None,
    target_lang: TargetLang = None,
    documents: Documents = None,
    template: Annotated[
        Template | None, Option(help="For a causal model.", show_default="one that it was trained on")
    ] = None,
    dtype: Annotated[Precision, Option()] = Precision.float32,
) -> None:
    """Translate standard input to standard output, line for line."""
    from cfe_core.data.corpus import decode_lines, read_lines
    from cfe_core.data.pretrained import load_config, model_folder
    from cfe_core.evaluate import decoding, prompting

    if load_config(model_folder(model), "a translation model").is_encoder_decoder:
        if documents or template:
            raise ValueError(
                f"{model} is an encoder-decoder, which reads no context: leave out --documents and --template"
            )
        translator, vocabulary = decoding.load_translator(model, source_lang, target_lang, dtype=dtype.dtype)
        run = partial(decoding.translate, translator, vocabulary)
    else:
        run = partial(
            prompting.Prompted.load(model, dtype=dtype.dtype).translate,
            source_lang=source_lang,
            target_lang=target_lang,
            template=template.value if template else None,
            documents=None if documents is None else list(read_lines(documents)),
        )
    for line in run(
        list(decode_lines(sys.stdin.buffer, "standard input")), beam=beam, length_penalty=length_penalty
    ):
        print(line)
