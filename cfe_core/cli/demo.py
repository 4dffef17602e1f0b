import tempfile
from pathlib import Path


def demo() -> None:
    """Train, fine-tune with CFE, translate and time a toy model: offline, in a minute or two."""
    from cfe_core.demo.tour import tour

    with tempfile.TemporaryDirectory(prefix="cfe-demo-") as folder:
        for line in tour(Path(folder)):
            print(line, flush=True)
