import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cfe_core.cli.options import Documents


def evaluate(
    hypotheses: Annotated[list[Path], Argument(help="Each system's translations.")],
    reference: Annotated[list[Path], Option(metavar="FILE", help="A reference translation. May repeat.")],
    documents: Documents = None,
    as_json: Annotated[bool, Option("--json", help="A line of JSON for each system.")] = False,
) -> None:
    """Measure BLEU and chrF with SacreBLEU, and with --documents also d-BLEU."""
    from cfe_core.data.corpus import read_parallel
    from cfe_core.evaluate.metrics import evaluate

    results = []
    for system in hypotheses:
        files = [system, *reference, *filter(None, [documents])]
        rows = list(read_parallel(files))
        lines, *references = ([row[column] for row in rows] for column in range(len(files)))
        names = references.pop() if documents else None
        results.append((str(system), evaluate(lines, references, names)))
    if as_json:
        for name, quality in results:
            print(
                json.dumps({"system": name} | {key: x for key, x in asdict(quality).items() if x is not None})
            )
        return
    print(f"  BLEU    chrF  {'d-BLEU  ' if documents else ''}system")
    for name, quality in results:
        scores = (quality.bleu, quality.chrf, quality.d_bleu)
        print(*(f"{score:6.2f}" for score in scores if score is not None), name, sep="  ")
    print(f"BLEU signature: {results[0][1].signature}")
