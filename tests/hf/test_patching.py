"""Undoing a patch, what a patched model says of itself, and the smallest steps."""

import copy
import pickle
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import cfe_core as cfe
from cfe_core.hf import tables
from cfe_core.hf.unpad_rows import LAYOUT, unpad_rows
from tests import oracle
from tests.hf import test_causal, test_padded, test_patch
from tests.hf.calls import ATTENTION, LOSS, NORM, kernel_calls
from tests.hf.test_causal import packed, padded, pairs_of
from tests.hf.test_patch import assert_same, gradients, make_batch, patch

BUILDERS = {"marian": test_patch.build, "t5": test_padded.build, "llama": test_causal.build}
ONE_LAYER = {
    "marian": {"encoder_layers": 1, "decoder_layers": 1},
    "t5": {"layers": 1},
    "llama": {"num_hidden_layers": 1},
}
each_kind = pytest.mark.parametrize("family", BUILDERS)
on_the_host = pytest.mark.skipif(not oracle.ON_HOST, reason="a GPU fuses steps of any size")


def batch_for(family):
    return padded(pairs_of([5, 9])) if family == "llama" else make_batch("plain")


@each_kind
def test_unpatch_leaves_a_stock_model(family):
    stock, batch = BUILDERS[family](family), batch_for(family)
    model = patch(copy.deepcopy(stock))
    model(**batch)
    assert cfe.hf.unpatch(model) is model
    for ours, theirs in zip(model.modules(), stock.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() == vars(theirs).keys()
    assert torch.equal(model(**batch).loss, stock(**batch).loss)
    assert cfe.hf.fast_paths(cfe.hf.unpatch(model)) == ()
    assert patch(model)(**batch).logits is None


def test_a_model_says_which_fast_paths_it_has():
    def paths(family, wrap=lambda model: model, build=test_causal.build):
        return set(cfe.hf.fast_paths(wrap(cfe.hf.patch(BUILDERS.get(family, build)(family)))))

    def with_an_adapter_on_the_head(model):
        return get_peft_model(model, LoraConfig(r=2, target_modules=["lm_head"]))

    rows, cfe_paths = {"no padding", "packed attention"}, {"fused loss", "all-ones shortcut"}
    assert paths("marian") == rows | cfe_paths | {"fused layers"}
    assert paths("t5") == paths("fsmt", build=test_padded.build) == cfe_paths
    assert paths("llama") == rows | {"fused loss"}
    assert paths("gemma2") == paths("llama", with_an_adapter_on_the_head) == rows  # the first caps its logits
    assert "fast paths: fused loss, all-ones shortcut" in repr(patch(test_padded.build("t5")))


def test_layers_may_be_wrapped_before_or_after():
    stock = test_patch.build("mbart")
    model = copy.deepcopy(stock)
    encoder, decoder = model.model.encoder.layers, model.model.decoder.layers
    encoder[0] = checkpoint_wrapper(encoder[0])
    patch(model)
    decoder[1] = checkpoint_wrapper(decoder[1])
    batch = make_batch()
    (model(**batch).loss + test_patch.stock_loss(stock, **batch)).backward()
    torch.testing.assert_close(*([*gradients(each).values()] for each in (model, stock)))


def test_a_layer_that_peft_trains_as_a_copy_is_patched_too():
    adapter = LoraConfig(r=2, target_modules=["encoder.layers.1.fc1"], modules_to_save=["decoder.layers.0"])
    stock = get_peft_model(test_patch.build("mbart"), adapter).train()
    model, batch = patch(copy.deepcopy(stock)), make_batch()
    (model(**batch).loss + test_patch.stock_loss(stock, **batch)).backward()
    torch.testing.assert_close(gradients(model), gradients(stock))


def test_a_layer_that_is_shared_is_patched_once():
    stock = test_patch.build("mbart")
    stock.model.decoder.layers[1] = stock.model.decoder.layers[0]
    model = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock))))
    assert_same(stock, model, make_batch())
    assert type(cfe.hf.unpatch(model).model.decoder.layers[0]) is type(stock.model.decoder.layers[0])


def test_a_wrapper_that_has_kept_the_stock_forward_gets_ours():
    adapter = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=2, adapter_layers=1)
    stock = test_causal.build("llama", **ONE_LAYER["llama"])
    stock, model = (get_peft_model(each, adapter).train() for each in (copy.deepcopy(stock), stock))
    model.load_state_dict(stock.state_dict())
    pairs = pairs_of([5, 9])
    test_causal.assert_equals_one_at_a_time(stock, pairs, padded(pairs), patch(model))


@pytest.mark.parametrize(
    ("kind", "options", "name"),
    [
        ("LoraConfig", {"alora_invocation_tokens": [2]}, "alora_invocation_tokens"),
        ("LilyConfig", {}, "LilyConfig"),
        ("PolyConfig", {}, "PolyConfig"),
    ],
)
def test_an_adapter_that_depends_on_the_batchs_layout_is_refused_in_any_order(kind, options, name):
    if not hasattr(peft, kind):
        pytest.skip(f"this PEFT has no {kind}")
    adapter = getattr(peft, kind)(task_type="CAUSAL_LM", target_modules=["q_proj"], **options)
    first, second = (test_causal.build("llama", **ONE_LAYER["llama"]) for _ in range(2))
    with pytest.raises(ValueError, match=f"an adapter with {name}"):
        patch(get_peft_model(first, adapter))
    with pytest.raises(ValueError, match=f"an adapter with {name}"):
        get_peft_model(patch(second), adapter)
    if kind == "LoraConfig":  # only an adapter of the same kind can be added
        plain = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
        model = patch(get_peft_model(test_causal.build("llama", **ONE_LAYER["llama"]), plain))
        model.add_adapter("later", adapter)
        model.set_adapter("later")
        with pytest.raises(ValueError, match=f"an adapter with {name}"):
            model(**batch_for("llama"))


@each_kind
def test_a_users_attention_function_is_refused_and_a_kernel_from_the_hub_is_not(family, monkeypatch):
    model = patch(BUILDERS[family](family, **ONE_LAYER[family]))
    batch = batch_for(family) if family == "llama" else make_batch("cfe")
    functions, expected = transformers.AttentionInterface._global_mapping, model(**batch).loss
    for name in ("mine", "someone/kernel"):
        monkeypatch.setitem(functions, name, lambda *x, **y: functions["sdpa"](*x, **y))
    model.config._attn_implementation = "someone/kernel"
    assert model(**batch).loss == expected
    model.config._attn_implementation = "mine"
    with pytest.raises(ValueError, match="attn_implementation 'mine' is a function from tests"):
        model(**batch)
    if family == "llama":
        with pytest.raises(ValueError, match="attn_implementation 'mine'"):
            model.model(batch["input_ids"], use_cache=False)


@each_kind
def test_torchs_default_device_changes_nothing(family):
    model = patch(BUILDERS[family](family, **ONE_LAYER[family]))
    batch = batch_for(family) if family == "llama" else make_batch("cfe")
    expected = model(**batch).loss
    with torch.device("meta"):
        assert model(**batch).loss == expected


def test_nor_does_it_for_packed_rows():
    ids, labels = torch.tensor([[5, 6, 2, 7, 2]]), torch.tensor([[5, 6, -100, 7, 2]])
    layout = dict.fromkeys(LAYOUT) | {"seq_idx": torch.tensor([[0, 0, 0, 1, 1]])}
    with torch.device("meta"):
        rows = unpad_rows(labels, **layout)
        assert rows.ignores_an_end(ids, 2)
    assert (rows.lengths.tolist(), rows.positions.tolist()) == ([3, 2], [0, 1, 2, 0, 1])


def replica_of(module):
    """As `nn.DataParallel` makes one, which needs GPUs: its weights are tensors, and not parameters."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        setattr(replica, name, replica_of(child))
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica


@each_kind
@pytest.mark.parametrize("training", [True, False])
def test_a_replica_gives_the_same_loss(family, training):
    model = patch(BUILDERS[family](family, **ONE_LAYER[family])).train(training)
    batch = packed(pairs_of([5, 9])) if family == "llama" else make_batch()
    replica = replica_of(model)
    assert not [*replica.parameters()]
    torch.testing.assert_close(replica(**batch).loss, model(**batch).loss)


@pytest.mark.parametrize("training", [True, False])
def test_what_would_change_a_stock_causal_models_loss_is_refused(training):
    model, batch = patch(test_causal.build("llama")).train(training), batch_for("llama")
    for name, value in {"shift_labels": batch["labels"], "ignore_index": 0}.items():
        with pytest.raises(ValueError, match=f"cannot take {name}"):
            model(**batch, **{name: value})
    model.loss_function = lambda logits, **_: logits.square().mean()
    with pytest.raises(ValueError, match="a loss_function of its own"):
        model(**batch)


def test_training_in_eval_mode_warns_once_and_evaluating_does_not():
    model, batch = patch(test_patch.build("marian")).eval(), make_batch()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = [model(**batch).loss for _ in range(2)]
        assert not caught
        sum(losses).backward()
    assert ["call model.train()" in str(warning.message) for warning in caught] == [True]


def test_the_parts_of_the_loss_are_the_same_from_a_head_that_must_be_called():
    model, batch = patch(test_patch.build("marian")), make_batch()
    fused = dict(model(**batch))
    model.lm_head.register_forward_hook(lambda *_: None)
    assert fused.keys() == {"loss", "mle", "hinge", "fluency_nll", "open_share"}
    torch.testing.assert_close(dict(model(**batch)), fused)


@on_the_host
@pytest.mark.parametrize("family", ["marian", "mbart"])
@pytest.mark.parametrize("scored", [False, True])
def test_one_short_sentence_takes_no_fused_layer_and_gets_the_same_gradients(family, scored):
    stock = test_patch.build(family, vocab_size=60_000)
    batch = {name: x[3:, :3] for name, x in make_batch("cfe" if scored else "plain").items()}
    with kernel_calls() as calls:
        assert_same(stock, model := patch(copy.deepcopy(stock)), batch)
    assert calls.keys() == {ATTENTION}
    with kernel_calls() as calls:
        model.float()(**batch)
    assert LOSS in calls  # which is never the dearer in float32


@on_the_host
@pytest.mark.parametrize("family", [*BUILDERS, "backbone"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_an_embeddings_gradient_is_one_table_on_huge_pages_under_checkpointing_too(family):
    kind = "llama" if family == "backbone" else family
    model, batch = cfe.hf.patch(BUILDERS[kind](kind, **ONE_LAYER[kind])), batch_for(kind)
    model.gradient_checkpointing_enable()
    with mock.patch.object(tables, "large_empty", wraps=tables.large_empty) as made:
        output = model.model(batch["input_ids"], use_cache=False) if family == "backbone" else model(**batch)
        output[0].sum().backward()
    assert made.call_count == 1
    assert not model.get_input_embeddings().weight.grad.is_sparse


def test_a_float16_table_that_is_looked_up_twice_gets_the_stock_gradient():
    stock, batch = test_padded.build("t5", 1).half(), make_batch("plain")
    model = cfe.hf.patch(copy.deepcopy(stock))
    (model(**batch).loss + stock(**batch).loss).backward()
    ours, theirs = (each.shared.weight.grad.float() for each in (model, stock))
    assert (ours - theirs).norm() <= 0.01 * theirs.norm()


def test_the_embedding_is_looked_up_within_the_backbones_hooks():
    """FSDP reduces a unit's gradients as soon as its inputs have theirs."""
    model, inputs = cfe.hf.patch(test_causal.build("llama", **ONE_LAYER["llama"])), {}
    model.model.register_forward_pre_hook(lambda _, __, kwargs: inputs.update(kwargs), with_kwargs=True)
    model(**batch_for("llama"))
    assert "input_ids" in inputs and "inputs_embeds" not in inputs


@pytest.mark.parametrize("option", [{"padding_idx": 7}, {"max_norm": 0.1}], ids=str)
def test_an_embeddings_own_options_hold(option):
    stock, pairs = test_causal.build("llama", **ONE_LAYER["llama"]), pairs_of([40], vocabulary=8)
    vars(stock.get_input_embeddings()).update(option)
    test_causal.assert_equals_one_at_a_time(stock, pairs, packed(pairs))


def test_an_embedding_that_counts_its_tokens_is_refused():
    model = test_causal.build("llama", **ONE_LAYER["llama"])
    model.get_input_embeddings().scale_grad_by_freq = True
    with pytest.raises(ValueError, match="an embedding has scale_grad_by_freq"):
        cfe.hf.patch(model)


def test_one_segment_alone():
    pairs = pairs_of([9])
    test_causal.assert_equals_one_at_a_time(test_causal.build("llama"), pairs, packed(pairs))


@each_kind
def test_a_compiled_model_is_right_and_stops_compiling_for_new_lengths(family):
    stock, graphs, counts = BUILDERS[family](family, **ONE_LAYER[family]).float(), [], []
    torch.compiler.reset()
    model = cfe.hf.patch(copy.deepcopy(stock))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True)
    for lengths in ([20, 5, 9], [7, 19, 4], [6, 18, 12]):
        batch = padded(pairs_of(lengths))
        with kernel_calls() as calls:
            (ours := compiled(**batch).loss).backward()
        torch.testing.assert_close(ours, stock(**batch).loss)
        counts.append(len(graphs))
    assert (
        calls.keys() == {"marian": {ATTENTION, NORM, LOSS}, "t5": {LOSS}, "llama": {ATTENTION, LOSS}}[family]
    )
    traced = {str(node.target) for graph in graphs for node in graph.graph.nodes}
    assert {"cfe.summed_losses.default", *["cfe.attention.default"] * (family != "t5")} <= traced
    assert counts[0] == counts[2]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("collate", [packed, padded])
def test_the_backbone_packs_for_a_trainer_that_calls_it(family, collate):
    stock, pairs = test_causal.build(family), pairs_of([5, 9, 3])
    batch = {name: x for name, x in collate(pairs).items() if name != "labels"}
    kept = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) == 1
    with kernel_calls() as calls:
        states = cfe.hf.patch(copy.deepcopy(stock)).base_model(**batch, use_cache=False).last_hidden_state
        states.sum().backward()
    assert calls == {ATTENTION: 2}
    expected = torch.cat([stock.base_model(ids[None]).last_hidden_state[0] for ids, _ in pairs])
    torch.testing.assert_close(states[kept], expected)
    assert not states[~kept].any()


def test_a_stock_forward_that_a_trainer_has_kept_can_read_the_packed_backbone():
    stock, ids = test_causal.build("gpt2", n_layer=1), oracle.randint(test_causal.VOCABULARY, 2, 5)
    kept = (model := copy.deepcopy(stock)).forward
    cfe.hf.patch(model)
    torch.testing.assert_close(kept(ids, use_cache=False).logits, stock(ids).logits)


def test_the_collator_goes_to_a_loaders_workers_without_a_patched_model():
    tokenizer = transformers.BartTokenizer(vocab={"<s>": 0, "<pad>": 1, "</s>": 2}, merges=[])
    model = test_patch.build("marian", **ONE_LAYER["marian"])
    collator = cfe.hf.CFECollator(tokenizer, model)
    examples = [{"input_ids": [5, 2], "labels": [6, 2], "teacher_nll": [1.0, 2.0]}]
    with pytest.raises(ValueError, match="the model is not patched"):
        pickle.loads(pickle.dumps(collator))(examples)
    patch(model).enable_input_require_grads()  # as checkpointing does, with a hook that cannot be pickled
    assert pickle.loads(pickle.dumps(collator))(examples)["teacher_nll"].tolist() == [[1.0, 2.0]]


def test_without_labels_the_model_is_stock_at_the_padding_too_and_so_is_a_backbone_asked_for_more():
    stock, batch = test_causal.build("llama"), padded(pairs_of([5, 9])) | {"labels": None, "use_cache": False}
    model = cfe.hf.patch(copy.deepcopy(stock))
    with pytest.warns(UserWarning, match="training without labels"):
        assert torch.equal(model(**batch).logits, stock(**batch).logits)
    with pytest.warns(UserWarning, match="at stock speed, for its output_hidden_states"):
        ours, theirs = (each.model(**batch, output_hidden_states=True) for each in (model, stock))
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, rtol=0, atol=0)


def test_context_parallelism_is_refused():
    hooks = pytest.importorskip("accelerate.big_modeling")
    model = cfe.hf.patch(test_causal.build("llama"))
    hooks._attach_context_parallel_hooks(model)
    with pytest.raises(ValueError, match="as context parallelism does"):
        model.model(padded(pairs_of([5, 9]))["input_ids"], use_cache=False)


def test_where_padding_is_the_end_token_the_end_is_learnt_or_a_warning_says_that_it_is_not():
    tokenizer = transformers.BartTokenizer(
        vocab={"<s>": 0, "<pad>": 1, "</s>": 2}, merges=[], pad_token="</s>"
    )
    stock, rows = test_causal.build("llama", pad_token_id=2), [[5, 6, 7, 2], [8, 9, 2]]
    pairs, model = [(torch.tensor(x, device=oracle.DEVICE),) * 2 for x in rows], patch(copy.deepcopy(stock))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        test_causal.assert_equals_one_at_a_time(stock, pairs, padded(pairs), model)
    masking = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.warns(UserWarning, match="does not learn to stop"):
        model(**masking([{"input_ids": x} for x in rows]).to(oracle.DEVICE))
