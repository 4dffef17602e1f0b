import json
from enum import StrEnum
from functools import cache, partial
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import DeviceMap, Documents, Encoding, Precision, SourceLang, TargetLang


class Template(StrEnum):
    sentence = "sentence"
    context = "context"
    document = "document"


def translate(
    model: Annotated[str, Argument(help="A run's folder, a model folder or a hub name.")],
    beam: Annotated[int | None, Option(min=1, show_default="the model's own")] = None,
    length_penalty: Annotated[float | None, Option(show_default="the model's own")] = None,
    n_best: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Write the N best as JSON Lines; with --rerank, choose among them."),
    ] = None,
    rerank: Annotated[
        str | None, Option(metavar="LLM", help="Of the beam's translations, take this LLM's likeliest.")
    ] = None,
    refine: Annotated[
        str | None, Option(metavar="LLM", help="Ask this chat model to make each translation more fluent.")
    ] = None,
    seed: Annotated[int, Option(help="For the sampling of --refine.")] = 1,
    source_lang: SourceLang = None,
    target_lang: TargetLang = None,
    documents: Documents = None,
    template: Annotated[
        Template | None, Option(help="For a causal model.", show_default="one that it was trained on")
    ] = None,
    encoding: Encoding = "utf-8",
    dtype: Annotated[
        Precision | None, Option(show_default="float32, and the fastest for --rerank and --refine")
    ] = None,
    device_map: DeviceMap = None,
) -> None:
    """Translate standard input to standard output, line for line."""
    from cfe_core.data.corpus import STANDARD_INPUT, check_read_once, read_lines
    from cfe_core.devices import advising
    from cfe_core.evaluate.streaming import load_search, n_best_lists, translations

    if n_best and refine and not rerank:
        raise ValueError("--refine takes one translation a line: leave out --n-best, or add --rerank")
    check_read_once([STANDARD_INPUT, documents or ""])
    lines = read_lines(STANDARD_INPUT, encoding)
    names = None if documents is None else read_lines(documents, encoding)
    with advising(lambda: "give a smaller --beam, a 16-bit --dtype, or --device-map auto on more cards"):
        search = load_search(
            model,
            source_lang=source_lang,
            target_lang=target_lang,
            template=template.value if template else None,
            in_documents=documents is not None,
            beam=beam,
            length_penalty=length_penalty,
            least_beam=n_best or 1,
            dtype=(dtype or Precision.float32).dtype,
            device_map=device_map,
        )
        if n_best and not rerank:
            for number, candidates in enumerate(n_best_lists(search, lines, n_best, names), start=1):
                record = {"line": number, "candidates": [candidate._asdict() for candidate in candidates]}
                print(json.dumps(record, ensure_ascii=False), flush=True)
            return
        reranker = refiner = None
        if rerank or refine:
            from cfe_core.teacher import Teacher

            load = cache(partial(Teacher.load, dtype=dtype.dtype if dtype else None, device_map=device_map))
            reranker, refiner = (load(name) if name else None for name in (rerank, refine))
        for line in translations(
            search, lines, names, reranker=reranker, count=n_best, refiner=refiner, seed=seed
        ):
            print(line, flush=True)
