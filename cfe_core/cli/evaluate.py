import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def evaluate(
    hypotheses: Annotated[list[Path], Argument(help="Each system's translations.")],
    reference: Annotated[list[Path], Option(metavar="FILE", help="A reference translation. May repeat.")],
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each system.")] = False,
) -> None:
    """Measure BLEU and chrF with SacreBLEU."""
    from cfe_core.data.corpus import read_parallel
    from cfe_core.evaluate.metrics import evaluate

    results = []
    for system in hypotheses:
        rows = list(read_parallel([system, *reference]))
        lines, *references = ([row[column] for row in rows] for column in range(1 + len(reference)))
        results.append((str(system), evaluate(lines, references)))
    if as_json:
        for name, quality in results:
            print(json.dumps({"system": name, **asdict(quality)}))
        return
    print("  BLEU    chrF  system")
    for name, quality in results:
        print(f"{quality.bleu:6.2f}  {quality.chrf:6.2f}  {name}")
    print(f"BLEU signature: {results[0][1].signature}")
