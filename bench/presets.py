"""What each kind of hardware runs. A benchmark's argument that is a key of `cases` takes each of its values.

The values make up the case's name, so two results of one name are of the same work.
"""

from dataclasses import dataclass, field, replace

import torch

from bench.result_file import PEAK

# The quick run has one or two cases for each target, from these files.
QUICK_FILES = ("test_step", "test_e3", "test_loss", "test_attention", "test_packing", "test_score")
QUICK_ROUNDS = 3
# Width, layers, heads, key heads, feed-forward, vocabulary. "35M" is a quarter of SmolLM2-135M: its layers,
# with the same share of the work in the head.
LLAMAS = {
    "tiny": (32, 1, 2, 1, 32, 400),
    "20M": (256, 4, 4, 4, 688, 32000),
    "35M": (576, 8, 9, 3, 1536, 12288),
    "220M": (1024, 12, 16, 16, 2752, 32000),
    "1.3B": (2048, 24, 16, 16, 5504, 32000),
}
HEADS, MASKS = (8, 8, 64), ("bidirectional", "causal", "cross")  # query heads, key heads, head_dim


@dataclass(frozen=True)
class Preset:
    name: str
    cases: dict[str, list]
    quick: dict[str, list]  # in the place of those cases
    file_order: tuple[int, ...]  # sentences a batch, for the stock loops that score
    by_length: tuple[int, ...]
    rows_at_once: int  # of a product that runs at the full rate
    log_every: int  # steps that are timed together
    more_rounds: int = 1
    without: dict[str, str] = field(default_factory=dict)  # a word in peers' names, and why they cannot run

    def quickly(self) -> "Preset":
        slow = dict.fromkeys(("compiled", "patched model", "Python lists"), "left out of the quick run")
        return replace(self, cases=self.cases | self.quick, without=slow | self.without)


def attention(large: int, long: int, grouped: tuple[int, int, int]) -> list[tuple]:
    return [
        *(("sentences", mask, tokens, HEADS) for tokens in (3584, large) for mask in MASKS),
        *((kind, mask, long, HEADS) for kind in ("long", "mixed") for mask in MASKS[:2]),
        ("long", "causal", long, grouped),
    ]


def sweeps(tokens: int, width: int, vocabulary: int) -> dict[str, list]:
    """Each changes one thing of a head of these sizes, or of attention."""
    head, counts = (tokens, width, vocabulary), [4**n for n in range(3, 9)]
    return {
        "by_tokens": [(n, (width, vocabulary)) for n in counts],
        "by_vocabulary": [(n, (tokens, width)) for n in (8000, 16001, 32000, 58101, 128256, 256000)],
        "by_width": [(n, (tokens, vocabulary)) for n in (128, 256, 512, 1000, 2048, 5120)],
        "by_ignored": [(percent, head) for percent in (0, 25, 50, 75, 95)],
        "by_closed": [(percent, head) for percent in (0, 25, 50, 75, 100)],
        "by_segment": [(4**n, max(4 * tokens, 4096), HEADS) for n in range(1, 7)],
        "by_sentences": [(n, HEADS) for n in counts],
    }


ANYWHERE = {
    "workspace": [16384],  # tokens
    "packing": [(count, capacity) for count in (1000, 30_000, 1_000_000) for capacity in (512, 2048, 4096)],
    "pairs": [300_000, 3_000_000],  # to prepare
    "evaluated": [1000, 10_000],  # lines
    "held_out": [("tiny", 100), ("base", 300)],  # a recipe, and pairs to validate on
    "saved": ["tiny", "base"],
    "translated": [("tiny", 1), ("tiny", 200), ("base", 32)],  # a recipe, and lines
}
QUICK_ANYWHERE = {
    "packing": [(1_000_000, 2048)],
    "pairs": [30_000],
    "evaluated": [1000],
    "held_out": [("tiny", 100)],
    "saved": ["tiny"],
    "translated": [("tiny", 1)],
}
CPU = Preset(
    "cpu",
    ANYWHERE
    | {
        # "fastest" is the device's best type.
        "step": [
            ("no padding", 2048, "fastest"),
            ("random", 2048, "fastest"),
            ("no padding", 2048, "float32"),
        ],
        "e3": [("20M", 2048, 1, 1)],  # a row's tokens, a batch's rows, a step's batches
        "head": [
            (2048, 512, 32000),  # tokens, width, vocabulary
            (200, 512, 32000),
            (750, 1024, 58101),
            (512, 512, 256000),
            (512, 5120, 32000),
        ],
        "hinge": [("tokens", 2048), ("groups", 2048)],
        "attention": attention(16384, 6144, (4, 1, 128)),
        "scored": [("35M", 4000)],  # tokens
        "trained": ["tiny"],
        **sweeps(512, 256, 8000),
    },
    QUICK_ANYWHERE
    | {
        "step": [("no padding", 512, "fastest"), ("random", 512, "fastest")],
        "e3": [("20M", 1024, 1, 1)],
        "head": [(512, 512, 32000)],
        "hinge": [("tokens", 512)],
        "workspace": [4096],
        "attention": [("sentences", "causal", 3584, HEADS), ("long", "causal", 2304, HEADS)],
        "scored": [("35M", 1000)],
    },
    file_order=(2, 4, 8, 32),
    by_length=(8, 16, 32),
    rows_at_once=1024,
    log_every=6,
)
H100 = Preset(
    "h100",
    ANYWHERE
    | {
        "step": [
            ("no padding", 3584, "fastest"),
            ("random", 3584, "fastest"),
            ("no padding", 16384, "fastest"),
        ],
        "e3": [("1.3B", 2048, 2, 4)],
        "head": [
            (4096, 512, 32000),
            (4096, 1024, 58101),
            (4096, 2048, 256000),
            (4096, 4096, 128256),
            (4096, 5120, 32000),
        ],
        "hinge": [("tokens", 3584), ("groups", 3584)],
        "attention": attention(32768, 16384, (32, 8, 128)),
        "scored": [("1.3B", 100_000)],
        "trained": ["tiny", "base"],
        "held_out": [("tiny", 100), ("base", 3000)],
        "translated": [("tiny", 1), ("base", 1000)],
        **sweeps(4096, 512, 32000),
    },
    QUICK_ANYWHERE
    | {
        "step": [("no padding", 3584, "fastest"), ("random", 3584, "fastest")],
        "head": [(4096, 512, 32000)],
        "attention": [("sentences", "causal", 3584, HEADS), ("long", "causal", 16384, HEADS)],
        "scored": [("1.3B", 20_000)],
    },
    file_order=(16, 64),
    by_length=(64, 256),
    rows_at_once=16384,
    log_every=50,
    more_rounds=4,
)
A800 = replace(H100, name="a800", without={"quack": "needs a Hopper card"})
_IN_11_GB = {
    # Every contender's weights and moments are held at once, beside stock's padded activations.
    "step": [("no padding", 2048, "fastest"), ("random", 1024, "fastest")],
    "e3": [("220M", 512, 1, 8)],
    "scored": [("220M", 20_000)],
}
GTX_1080_TI = replace(
    A800,
    name="1080ti",
    cases=A800.cases
    | _IN_11_GB
    | {
        "head": [(4096, 512, 32000), (4096, 1024, 58101), (1024, 512, 256000), (1024, 5120, 32000)],
        "attention": attention(16384, 6144, (4, 1, 128)),
        **sweeps(1024, 512, 32000),
    },
    quick=A800.quick | _IN_11_GB | {"attention": CPU.quick["attention"]},
    by_length=(32, 64),
    rows_at_once=4096,
    more_rounds=1,
    without=A800.without | dict.fromkeys(("patched model", PEAK), "left out to fit a small card"),
)
PRESETS = {preset.name: preset for preset in (CPU, GTX_1080_TI, A800, H100)}
LARGE_CARD_BYTES = 64 << 30


def preset_for(device: torch.device) -> Preset:
    """Any card without the memory of the large ones gets the 1080 Ti's sizes."""
    if device.type != "cuda":
        return CPU
    card = torch.cuda.get_device_properties(device)
    return GTX_1080_TI if card.total_memory < LARGE_CARD_BYTES else H100 if card.major >= 9 else A800


def label(case: object) -> str:
    """A case's part of a benchmark's name."""
    if not isinstance(case, tuple):
        return str(case)
    return ("x" if all(isinstance(x, int) for x in case) else "-").join(map(label, case))
