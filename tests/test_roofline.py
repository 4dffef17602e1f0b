"""The counts behind the projections and the cards' batch sizes, against formulas."""

import pytest
import torch

from bench.counting import Tally
from bench.roofline import in_a_process
from cfe_core.devices import largest_batch
from cfe_kernels import cards

PASCAL = cards.GTX_1080_TI


def test_a_launch_reads_and_writes_once_and_takes_the_longer_of_its_two_times():
    a, b = torch.empty(4096, 512), torch.empty(512, 2048)
    with Tally() as tally:
        c = (a @ b).T + torch.empty(4096).expand(2048, -1)
    product, addition = tally.launches
    assert product[1:] == (2 * 4096 * 512 * 2048, a.nbytes + b.nbytes + c.nbytes)
    assert addition[1:] == (0, 2 * c.nbytes + 4 * 4096)
    assert product.seconds(PASCAL) == pytest.approx(product.flops / 11.3e12)
    assert addition.seconds(PASCAL) == pytest.approx(addition.bytes / 484e9)
    assert (tally.held, tally.peak) == (c.nbytes, 2 * c.nbytes + 4 * 4096)


def test_on_both_cards_the_ops_count_as_their_formulas_say():
    counts = in_a_process("--case=cfe_loss", "--case=row kernel", "--case=attention")
    for card in cards.PROFILES:
        loss, rows, attention = counts[card.name].values()
        for side in loss.values():  # two passes of three products
            assert side["GFLOP"] == pytest.approx(6 * 2 * 3584 * 512 * 32000 / 1e9)
        assert rows["ours"]["MB"] == pytest.approx(2 * 3584 * 32000 * card.precision.itemsize / 1e6, rel=1e-3)
        # Four tensors forward and eight backward; a token sees about 40 keys.
        assert attention["ours"]["MB"] == pytest.approx(
            12 * 3584 * 512 * card.precision.itemsize / 1e6, rel=0.03
        )
        assert attention["ours"]["GFLOP"] == pytest.approx(7 * 2 * 3584 * 40 * 512 / 1e9, rel=0.15)


@pytest.mark.parametrize("card", cards.PROFILES, ids=lambda card: card.name)
def test_base_cfe_fits_at_the_cards_largest_batch_which_is_above_the_papers(card):
    tokens, case = largest_batch(card), "step, random batch"
    counts = in_a_process(f"--card={card.name}", f"--case={case}", "--side=ours", f"--tokens={tokens}")
    step = counts[card.name][case]["ours"]
    with_margin = 2 * step["peak bytes"] - step["kept bytes"]
    assert tokens > 3584
    assert 0.7 < with_margin / card.memory < 0.85
