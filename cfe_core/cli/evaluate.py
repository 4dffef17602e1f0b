from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import DeviceMap, Documents, Encoding, Precision
from cfe_core.evaluate import COMET_MODEL


def evaluate(
    hypotheses: Annotated[
        list[str],
        Argument(help="Each system's translations, as FILE, or as NAME=FILE for each of its seeds."),
    ],
    reference: Annotated[list[Path], Option(metavar="FILE", help="A reference translation. May repeat.")],
    baseline: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help="Adds differences, p-values and counts of lines.")
    ] = None,
    target_lang: Annotated[str | None, Option(help="Such as en or zh. METEOR needs it.")] = None,
    tokenize: Annotated[
        str | None,
        Option(help="BLEU's tokenizer in SacreBLEU.", show_default="by the language or the script"),
    ] = None,
    documents: Documents = None,
    meteor: Annotated[
        Path | None,
        Option(metavar="JAR", help="Adds METEOR: meteor-1.5.jar, from cs.cmu.edu/~alavie/METEOR."),
    ] = None,
    comet: Annotated[
        str | None, Option(metavar="COMMAND", help="Adds COMET: the comet-score that unbabel-comet installs.")
    ] = None,
    comet_model: Annotated[str, Option(help="A hub name, or a .ckpt file.")] = COMET_MODEL,
    source: Annotated[
        Path | None, Option(metavar="FILE", help="What was translated. COMET needs it.")
    ] = None,
    llm: Annotated[str | None, Option(help="Adds NLL and perplexity: a hub name or a folder.")] = None,
    dtype: Annotated[Precision | None, Option(help="For the LLM.", show_default="as in `cfe score`")] = None,
    device_map: DeviceMap = None,
    encoding: Encoding = "utf-8",
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each system.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="The tables in Markdown.")] = False,
) -> None:
    """Measure BLEU, chrF and more, over seeds and against a baseline."""
    from cfe_core.data.corpus import read_parallel
    from cfe_core.evaluate.systems import Metrics, compare
    from cfe_core.evaluate.tables import table

    if as_json and markdown:
        raise ValueError("give either --json or --markdown")
    if llm is None and (dtype or device_map):
        raise ValueError("--dtype and --device-map are for an LLM: give --llm, or leave them out")
    if comet is None and comet_model != COMET_MODEL:
        raise ValueError("--comet-model is for COMET: give --comet, or leave it out")
    systems = _systems(hypotheses, baseline)
    files = [*(file for seeds in systems.values() for file in seeds), *reference]
    files += filter(None, [source, documents])
    lines = list(read_parallel(files, encoding))
    text = {file: [line[column] for line in lines] for column, file in enumerate(files)}
    precision = dtype.dtype if dtype else None
    rows = compare(
        {name: [text[file] for file in seeds] for name, seeds in systems.items()},
        [text[file] for file in reference],
        Metrics(target_lang, tokenize, meteor, comet, comet_model, llm, precision, device_map),
        baseline=baseline,
        sources=text[source] if source else None,
        documents=text[documents] if documents else None,
    )
    print("\n".join(row.to_json() for row in rows) if as_json else table(rows, markdown=markdown))


def _systems(arguments: list[str], baseline: str | None) -> dict[str, list[Path]]:
    """Each system's files. One that is given twice is still one seed."""
    systems: dict[str, list[Path]] = {}
    for argument in arguments:
        name, _, file = argument.partition("=")
        if not (name and file) or Path(argument).exists():  # such as lr=0.001.en
            name = file = argument
        if Path(file) not in (seeds := systems.setdefault(name, [])):
            seeds.append(Path(file))
    if baseline is not None and baseline not in systems and Path(baseline).exists():
        return {baseline: [Path(baseline)]} | systems
    return systems
