"""A patched causal model computes what the stock model does for each segment on its own."""

import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import cfe_core as cfe
from cfe_core.hf.causal import FAMILIES
from cfe_core.packed import PackedRows
from tests import oracle
from tests.hf.calls import ATTENTION, kernel_calls
from tests.hf.test_patch import assert_gradients_agree
from tests.launches import Launches
from tests.oracle import DEVICE

pytestmark = pytest.mark.filterwarnings("ignore:.*training in eval mode")
each_family = pytest.mark.parametrize("family", FAMILIES)
VOCABULARY = 53
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 64}
SETTINGS = {
    "gpt2": {
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
}


def build(family, **settings):
    shape = SHAPE | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    if family != "gpt2":
        shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, **shape | SETTINGS.get(family, {}) | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x)
    return model.to(DEVICE).train()


def pairs_of(lengths, vocabulary=VOCABULARY):
    """Ids, and labels for the second half of each."""
    ids = [oracle.randint(vocabulary, n) for n in lengths]
    return [(x, x.masked_fill(torch.arange(len(x), device=DEVICE) < len(x) // 2, -100)) for x in ids]


def one_at_a_time(model, pairs):
    logits = torch.cat([model(ids[None], use_cache=False).logits[0, :-1] for ids, _ in pairs])
    return oracle.cross_entropy(logits, torch.cat([labels[1:] for _, labels in pairs]), 0.1)


def packed(pairs, by="position_ids"):
    ids, labels = (torch.cat(side)[None] for side in zip(*pairs, strict=True))
    lengths = torch.tensor([len(x) for x, _ in pairs])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    positions = {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]}
    layout = {
        "position_ids": positions,
        "a mask of ones too": positions | {"attention_mask": torch.ones_like(ids)},
        "cu_seq_lens": {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "seq_idx": {"seq_idx": torch.arange(len(pairs)).repeat_interleave(lengths)[None]},
    }[by]
    return {"input_ids": ids, "labels": labels} | {name: x.to(DEVICE) for name, x in layout.items()}


def padded(pairs, side="right"):
    def column(rows, padding):
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding, side)

    ids, labels = zip(*pairs, strict=True)
    mask = column([torch.ones_like(x) for x in ids], 0)
    return {"input_ids": column(ids, 2), "attention_mask": mask, "labels": column(labels, -100)}


def patched_copy(model):
    return cfe.hf.patch(copy.deepcopy(model), label_smoothing=0.1)


def assert_same(stock, expected, model, batch):
    output = model(**batch)
    assert (output.logits is None) == model.training
    (output.loss + expected).backward()
    torch.testing.assert_close(output.loss, expected, rtol=1e-5, atol=1e-6)
    assert_gradients_agree(model, stock)


def assert_equals_one_at_a_time(stock, pairs, batch, model=None):
    assert_same(stock, one_at_a_time(stock, pairs), model or patched_copy(stock), batch)


@each_family
@pytest.mark.parametrize("collate", [packed, padded])
def test_loss_and_gradients_equal_stock(family, collate):
    pairs = pairs_of([7, 1, 20, 2, 11])
    assert_equals_one_at_a_time(build(family), pairs, collate(pairs))


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=5),
    st.sampled_from(["position_ids", "a mask of ones too", "cu_seq_lens", "seq_idx"]),
    st.booleans(),
)
def test_however_a_row_is_packed_no_segment_sees_or_predicts_the_next(lengths, by, training):
    torch.manual_seed(len(lengths))
    pairs = [(ids, ids) for ids, _ in pairs_of(lengths)]
    assert_equals_one_at_a_time(build("gpt2", n_layer=1).train(training), pairs, packed(pairs, by))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("training", [True, False])
def test_left_padding_keeps_the_stock_positions(family, training):
    stock, batch = build(family).train(training), padded(pairs_of([7, 12, 4]), "left")
    logits = stock(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = oracle.cross_entropy(logits[:, :-1], batch["labels"][:, 1:], 0.1)
    assert_same(stock, expected, patched_copy(stock), batch)


def test_several_packed_rows_with_padding_give_each_segments_logits_in_eval_mode():
    stock, pairs = build("llama").eval(), pairs_of([5, 6, 4, 3])
    rows = [packed(pairs[:2]), packed(pairs[2:])]
    batch = padded([(row["input_ids"][0], row["labels"][0]) for row in rows])
    batch["position_ids"] = padded([(row["position_ids"][0],) * 2 for row in rows])["input_ids"]
    expected = torch.cat([stock(ids[None]).logits[0] for ids, _ in pairs])
    torch.testing.assert_close(patched_copy(stock)(**batch).logits[batch["attention_mask"] == 1], expected)
    assert_equals_one_at_a_time(stock.train(), pairs, batch)


def test_the_collator_that_transformers_ships():
    pairs = pairs_of([5, 9, 4])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in pairs])
    batch = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in batch.items()}
    assert_equals_one_at_a_time(build("qwen3"), pairs, batch)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_with_gradient_checkpointing(family, reentrant):
    stock, pairs = build(family), pairs_of([5, 9])
    model = patched_copy(stock)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_equals_one_at_a_time(stock, pairs, packed(pairs), model)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_smallest_step_is_checkpointed_too():
    """Its graph may be one of many that are held for one backward pass."""
    model, seen = patched_copy(build("llama", num_hidden_layers=1)), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda *_: seen.append(1))
    model(**packed(pairs_of([4]))).loss.backward()
    assert len(seen) == 2


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["lm_head"]], ids="-".join)
def test_with_lora(targets):
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets, init_lora_weights=False)
    pairs = pairs_of([5, 9])
    assert_equals_one_at_a_time(get_peft_model(build("llama"), config).train(), pairs, packed(pairs))


def test_only_tokens_with_a_loss_get_logits_and_no_mask_is_built():
    model, batch = patched_copy(build("llama", vocab_size=999)), packed(pairs_of([20] * 20, 999))
    batch["labels"][:, 40:] = -100
    with Launches() as launches, kernel_calls() as calls:
        model(**batch).loss.backward()
    assert launches.largest < 400 * 400
    assert calls[ATTENTION] == 2


@pytest.mark.parametrize(
    ("family", "window", "collate", "training"),
    [
        ("mistral", 8, packed, True),
        ("mistral", 7, padded, True),
        ("mistral", 3, packed, False),
        ("gemma3_text", 3, packed, True),
    ],
)
def test_a_sliding_window_is_exact_whether_or_not_it_holds_the_segments(family, window, collate, training):
    mixed = {"layer_types": ["sliding_attention", "full_attention"]} if family == "gemma3_text" else {}
    stock, pairs = build(family, sliding_window=window, **mixed).train(training), pairs_of([8, 2, 8, 3])
    assert_equals_one_at_a_time(stock, pairs, collate(pairs))


def test_attention_within_a_window_has_its_dropout():
    model = patched_copy(build("mistral", sliding_window=3, attention_dropout=0.5, num_hidden_layers=1))
    batch = packed(pairs_of([8]))
    assert model(**batch).loss != model(**batch).loss


def test_masked_tokens_take_room_in_a_window_and_a_batch_that_comes_packed_must_fit_it():
    stock, ids = build("mistral", sliding_window=6), oracle.randint(VOCABULARY, 1, 8)
    model, mask = patched_copy(stock), torch.tensor([[1, 1, 0, 0, 0, 1, 1, 1]], device=DEVICE)
    ours, theirs = (each.model(ids, mask, use_cache=False).last_hidden_state for each in (model, stock))
    torch.testing.assert_close(ours[mask == 1], theirs[mask == 1])
    with pytest.raises(ValueError, match="8 tokens outgrows the model's sliding_window of 6"):
        model(packed=PackedRows.of(ids[0], ids[0].cpu(), torch.tensor([8]), DEVICE))


def test_other_kinds_of_attention_are_refused():
    with pytest.raises(ValueError, match="is_causal=False"):
        cfe.hf.patch(build("llama", is_causal=False))
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="dynamic is exact up to 64 positions"):
        patched_copy(build("llama", rope_parameters=rope))(**packed(pairs_of([65, 3])))
    with pytest.raises(ValueError, match="attn_logit_softcapping"):
        cfe.hf.patch(build("gemma2", attn_logit_softcapping=50.0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.ones(2, 5).long()}, "attention_mask hides a position that has a label"),
        ({"teacher_nll": torch.ones(2, 5)}, "needs an encoder-decoder"),
        ({"token_type_ids": torch.ones(2, 5).long()}, "cannot take token_type_ids"),
        ({"cu_seq_lens_q": torch.tensor([0, 7, 5])}, "cu_seq_lens_q must rise"),
        ({"position_ids": torch.arange(60, 65)[None]}, "has 64 positions"),
    ],
)
def test_what_would_be_computed_differently_is_refused_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        patched_copy(build("gpt2"))(**padded(pairs_of([5, 3])) | {k: x.to(DEVICE) for k, x in change.items()})


def test_num_items_in_batch_and_a_batch_without_targets():
    model, batch = patched_copy(build("llama")), packed(pairs_of([4, 6]))
    torch.testing.assert_close(model(**batch, num_items_in_batch=20).loss, model(**batch).loss * 5 / 20)
    loss = model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward()
    assert loss == 0
    assert all(x.grad is not None and not x.grad.any() for x in model.parameters())


def test_it_generates_as_stock_and_can_be_pickled_and_saved(tmp_path):
    stock, batch = build("llama").eval(), padded(pairs_of([4, 6]), "left")
    model = pickle.loads(pickle.dumps(patched_copy(stock)))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    options = {"attention_mask": batch["attention_mask"], "max_new_tokens": 6, "pad_token_id": 2}
    ours, *others = (each.generate(batch["input_ids"], **options) for each in (model, stock, loaded))
    assert all(torch.equal(ours, theirs) for theirs in others)
