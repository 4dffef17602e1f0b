from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import DeviceMap, Encoding, Precision
from cfe_core.evaluate import COMET_MODEL


def compare(
    recipe: Annotated[str, Argument(help="For fine-tuning: a TOML file, tiny-cfe or base-cfe.")],
    data: Annotated[Path, Option(help="Training pairs, from `cfe prepare`. They are scored if need be.")],
    valid: Annotated[Path, Option(help="Validation pairs, prepared with --tokenizer DATA.")],
    source: Annotated[Path, Option(metavar="FILE", help="The test set.")],
    reference: Annotated[list[Path], Option(metavar="FILE", help="Its translation. May repeat.")],
    teacher: Annotated[str, Option(metavar="LLM", help="For CFE, for ReRank, and to judge fluency.")],
    out: Annotated[Path, Option(help="The comparison's folder. The same command, run again, resumes.")],
    pretrain: Annotated[str | None, Option(metavar="RECIPE", help="Such as tiny or base.")] = None,
    init: Annotated[str | None, Option(metavar="MODEL", help="In place of --pretrain.")] = None,
    system: Annotated[
        list[str] | None, Option(metavar="NAME[=SEEDS]", help="May repeat.", show_default="the paper's")
    ] = None,
    seeds: Annotated[int, Option(min=1, help="Of each fine-tuning.")] = 3,
    baseline: Annotated[str | None, Option(metavar="NAME", show_default="tx-on, the fair control")] = None,
    refiner: Annotated[str | None, Option(metavar="LLM", show_default="the teacher")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of RECIPE.")
    ] = None,
    target_lang: Annotated[str | None, Option(help="As for `cfe evaluate`, as are the next four.")] = None,
    tokenize: str | None = None,
    meteor: Annotated[Path | None, Option(metavar="JAR")] = None,
    comet: Annotated[str | None, Option(metavar="COMMAND")] = None,
    comet_model: str = COMET_MODEL,
    dtype: Annotated[Precision | None, Option(help="For the LLMs.", show_default="as in `cfe score`")] = None,
    device_map: DeviceMap = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Compare CFE with its paper's baselines: pre-train, fine-tune, translate, evaluate and report."""
    from cfe_core.comparison import Comparison
    from cfe_core.data.corpus import read_parallel
    from cfe_core.devices import advising
    from cfe_core.evaluate.systems import Metrics
    from cfe_core.train import Recipe

    start = Recipe.load(pretrain) if pretrain else init
    if start is None or (pretrain and init):
        raise ValueError("give either --pretrain RECIPE or --init MODEL")
    rows = list(read_parallel([source, *reference], encoding))
    sources, *references = ([row[column] for row in rows] for column in range(1 + len(reference)))
    precision = dtype.dtype if dtype else None
    comparison = Comparison(
        *(Recipe.load(recipe, settings or ()), start, data, valid, sources, references, teacher, out),
        systems=system or (),
        seeds=seeds,
        baseline=baseline,
        refiner=refiner,
        metrics=Metrics(target_lang, tokenize, meteor, comet, comet_model, None, precision, device_map),
    )
    with advising(lambda: "--set a smaller beam, or give the LLMs a 16-bit --dtype or --device-map auto"):
        print(comparison.run())
