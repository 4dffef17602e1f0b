"""Layouts without real ranks: the paper's models on the meta device, and what is refused."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from cfe_core.hf import patch
from cfe_core.hf.causal import FAMILIES
from cfe_core.packed import PackedRows
from cfe_core.train import Recipe, train
from cfe_core.train.causal_models import llama_config
from cfe_core.train.parallel.building import skeleton
from cfe_core.train.parallel.layout import Layout
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.parallel.sharding import keep_stage
from cfe_core.train.parallel.storage import local
from cfe_core.train.step import Step
from tests.hf.test_causal import build
from tests.launches import Launches
from tests.oracle import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:Set timeout")  # which ranks that are not real lack

# Llama 2 13B's published count, and the same formula for 24 layers of width 2,048.
LARGE = 13_015_864_320
SMALL = 24 * (4 * 2048**2 + 3 * 2048 * 5504 + 2 * 2048) + 2 * 32000 * 2048 + 2048


def part(name, world, rank, *settings):
    """The whole size of each weight that a rank has a part of, and how many elements it holds."""
    recipe = Recipe.load(name, settings)
    config, layout = llama_config(recipe, 32000), Layout.of(recipe, world)
    layout.check(config, min(stage.accumulate for stage in recipe.scheduled))
    dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        weights = dict(skeleton(config, Ranks(layout), torch.bfloat16).named_parameters())
    finally:
        dist.destroy_process_group()
    assert all(x.is_meta for x in weights.values())
    return {name: x.numel() for name, x in weights.items()}, sum(local(x).numel() for x in weights.values())


def test_the_papers_small_model_is_whole_on_each_replica_or_an_eighth_on_each_shard():
    for settings, share in (((), 1), (("shards=0",), 8)):
        sizes, held = part("e3-1.3b", 8, 3, *settings)
        assert sum(sizes.values()) == held * share == SMALL


def test_the_papers_large_model_is_split_over_64_ranks_or_over_8():
    stages = [part("e3-13b", 64, 8 * stage + stage) for stage in range(8)]
    assert sum(sum(sizes.values()) for sizes, _ in stages) == LARGE
    assert len({name for sizes, _ in stages for name in sizes}) == 40 * 9 + 3
    assert all(0.95 < 64 * held / LARGE < 1.1 for _, held in stages)
    sizes, held = part("e3-13b", 8, 7, "pipeline_parallel=1", "tensor_parallel=1", "shards=8")
    assert sum(sizes.values()) == 8 * held == LARGE


def rows():
    ids = torch.randint(50, (20,))
    return PackedRows.of(ids, ids, torch.tensor([7, 13]), DEVICE)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_stages_one_after_another_are_the_whole_model(family):
    model, batch, result = patch(build(family, num_hidden_layers=4, tie_word_embeddings=False)), rows(), None
    for stage in range(3):
        keep_stage(twin := copy.deepcopy(model), stage, 3)
        result = twin(packed=batch, earlier=result)
    torch.testing.assert_close(result.loss, model(packed=batch).loss)


def test_compiled_and_checkpointed_blocks_give_the_same_step_and_lengths_recompile_nothing():
    model, graphs, results = patch(build("llama")), [], []
    ids = torch.randint(50, (40,))
    batches = [
        PackedRows.of(ids[: sum(x)], ids[: sum(x)], torch.tensor(x), DEVICE)
        for x in ([7, 13], [5, 9, 20], [3, 3, 3, 25], [18, 19], [30, 2, 2])
    ]
    products = []
    torch.compiler.reset()
    for option in (False, True):
        recipe = Recipe(
            precision="float32", compile=option, activation_checkpointing=option, cuda_graph=False
        )
        with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
            results.append(Step(copy.deepcopy(model), recipe)(batches, 100, 1))
        with Launches() as launches:
            Step(copy.deepcopy(model), dataclasses.replace(recipe, compile=False))(batches[:1], 100, 1)
        products.append(launches.counts["mm"])
    torch.testing.assert_close(*results)
    assert products[1] > 1.2 * products[0]  # the blocks ran again on the way back
    assert 1 <= len(graphs) <= 3  # each whole, and shared by the blocks


@pytest.mark.parametrize(
    ("name", "world", "settings", "message"),
    [
        ("e3-13b", 8, [], "is 8 × 1 × 8, which does not divide this run's 8 ranks"),
        ("e3-tiny", 2, [], "a step has 1 batch, and 2 data-parallel ranks"),
        ("e3-tiny", 3, ["tensor_parallel=3"], r"must divide the model's num_attention_heads \(4\)"),
        ("e3-tiny", 2, ["pipeline_parallel=2", "accumulate=2"], "tied embeddings cannot be on two"),
        ("e3-1.3b", 32, ["pipeline_parallel=32"], "the model has 24 layers"),
        ("base", 2, ["shards=2", "accumulate=2"], "an encoder-decoder trains on replicas only"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_loads(tmp_path, name, world, settings, message):
    dist.init_process_group("fake", rank=0, world_size=world, store=FakeStore())
    try:
        with pytest.raises(ValueError, match=message):
            train(Recipe.load(name, settings), tmp_path / "no data", tmp_path / "run")
    finally:
        dist.destroy_process_group()
    assert not list(tmp_path.iterdir())
