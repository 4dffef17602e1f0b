"""The systems that can be compared, and which of them a user has asked for."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from cfe_core.train.settings import check_keys

PRETRAINED, CONTROL = "tx", "tx-on"

# What each fine-tuning changes in the recipe.
FINE_TUNINGS: dict[str, dict[str, Any]] = {
    CONTROL: {"objective": "mle"},
    "ss": {"objective": "ss"},
    "cass": {"objective": "cass"},
    "tfn": {"objective": "tfn"},
    "no-cl": {"objective": "no-cl"},
    "cfe": {"objective": "cfe"},
    "cfe-sentence": {"objective": "cfe", "hinge": "sentence"},
    "cfe-printed": {"objective": "cfe", "second_pass": "printed"},
}


class System(NamedTuple):
    model: str  # the pre-trained one, or a fine-tuning
    then: Literal["rerank", "refine"] | None = None


SYSTEMS = {name: System(name) for name in (PRETRAINED, *FINE_TUNINGS)} | {
    "refine": System(PRETRAINED, "refine"),
    "rerank": System(PRETRAINED, "rerank"),
    "cfe+rerank": System("cfe", "rerank"),
}
_VARIANTS = ("cfe-sentence", "cfe-printed")


def chosen(wanted: Sequence[str], seeds: int) -> dict[str, int]:
    """Each system's number of seeds, from `NAME` or `NAME=SEEDS`. With none named, those of the paper."""
    counts: dict[str, int] = {}
    for choice in wanted or [name for name in SYSTEMS if name not in _VARIANTS]:
        name, given, count = choice.partition("=")
        check_keys("the comparison", [name], SYSTEMS, "system")
        if given and not (count.isdecimal() and int(count) > 0):
            raise ValueError(f"expected a system as NAME or NAME=SEEDS, such as cfe=3; got {choice}")
        once = SYSTEMS[name].model == PRETRAINED
        if given and once and int(count) > 1:
            raise ValueError(f"{name} comes from the one pre-trained model, and has no seeds; got {choice}")
        counts[name] = 1 if once else int(count or seeds)
    return counts


def outputs(counts: Mapping[str, int], first_seed: int) -> list[tuple[str, int | None]]:
    """Every system with each of its seeds. One that needs no fine-tuning has None."""
    return [
        (name, None if SYSTEMS[name].model == PRETRAINED else first_seed + index)
        for name, count in counts.items()
        for index in range(count)
    ]
