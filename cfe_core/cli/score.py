from typing import Annotated

from typer import Option

from cfe_core.cli.options import Data, Precision


def score(
    data: Data,
    teacher: Annotated[str, Option(help="A causal language model: a hub name or a folder.")],
    dtype: Annotated[Precision | None, Option(show_default="the fastest that is safe on the device")] = None,
    device_map: Annotated[str | None, Option(help="As in transformers: auto, cpu, cuda:1 and so on.")] = None,
) -> None:
    """Add a language model's NLL for each target token, which CFE trains against."""
    from cfe_core.data.store import Store
    from cfe_core.teacher.language_model import Teacher
    from cfe_core.teacher.scoring import score

    store = Store.open(data, with_scores=False)
    store.require_pairs("`cfe score`")  # before a teacher is loaded in vain
    print(score(store, Teacher.load(teacher, dtype=dtype.dtype if dtype else None, device_map=device_map)))
