"""T5's family and FSMT keep their stock layers, and compute what the stock model does when run twice."""

import copy
import pickle

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

import cfe_core as cfe
from tests.hf.calls import LOSS, kernel_calls
from tests.hf.test_patch import (
    PAD,
    VOCABULARY,
    WIDTH,
    assert_gradients_agree,
    gradients,
    make_batch,
    patch,
    stock_loss,
)
from tests.oracle import DEVICE, ON_HOST

each_family = pytest.mark.parametrize("family", ["t5", "mt5", "umt5", "longt5", "fsmt"])
each_layout = pytest.mark.parametrize("family", ["t5", "fsmt"])
pytestmark = pytest.mark.filterwarnings("ignore:.*(training in eval mode|gradient_checkpointing_enable)")


def build(family, layers=2, **settings):
    shape = {"d_model": WIDTH, "pad_token_id": PAD, "eos_token_id": 2, "decoder_start_token_id": 2}
    if family == "fsmt":
        stack = {"layers": layers, "attention_heads": 2, "ffn_dim": 48}
        shape |= {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()}
        shape |= {"src_vocab_size": VOCABULARY, "tgt_vocab_size": VOCABULARY, "dropout": 0.0}
    else:
        shape |= {"vocab_size": VOCABULARY, "num_layers": layers, "num_heads": 2, "d_kv": 8, "d_ff": 48}
        shape |= {"dropout_rate": 0.0, "local_radius": 3}
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for x in model.parameters():
            x.normal_(float(x.dim() == 1 and x.mean() > 0.5), 0.2)
    return model.to(DEVICE).train()


def with_decoder_inputs(model, batch):
    """Without them, the stock FSMT would decode from the source."""
    return batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(batch["labels"].clone())}


def assert_same(stock, batch, patched=None):
    patched = patched or patch(copy.deepcopy(stock))
    output, expected = patched(**batch), stock_loss(stock, **with_decoder_inputs(stock, batch) | batch)
    assert (output.logits is None) == patched.training
    (output.loss + expected).backward()
    torch.testing.assert_close(output.loss, expected)
    assert_gradients_agree(patched, stock)


@each_family
@pytest.mark.parametrize("objective", ["plain", "cfe", "groups", "evaluation"])
def test_loss_and_gradients_are_the_stock_models(family, objective):
    with kernel_calls() as calls:
        assert_same(build(family).train(objective != "evaluation"), make_batch(objective))
    assert calls[LOSS] == {"plain": 1, "evaluation": 0}.get(objective, 2)


@each_family
def test_the_second_pass_has_no_queries_or_keys_and_reads_each_weight_with_the_first(family):
    model, seen = patch(build(family, layers=1)), {}
    for name, module in model.get_decoder().named_modules():
        if name.endswith((".q", ".q_proj")):
            module.register_forward_pre_hook(
                lambda _, x, name=name: seen.update({name: x[0].numel() // WIDTH})
            )
    model(**make_batch())
    # Self-attention, and then cross-attention. The two shortest pairs fit in the row of the longest.
    rows = 3 if ON_HOST and family in ("t5", "mt5") else 4
    assert list(seen.values()) == [2 * rows * 7, rows * 7]


def test_neftune_sees_the_batch_as_it_came():
    model, shapes = patch(build("t5", 1)), []
    model.get_input_embeddings().neftune_noise_alpha = 5
    model.encoder.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    model(**make_batch())
    assert shapes[0] == (4, 9)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 7)), min_size=2, max_size=6), st.booleans())
def test_sentences_that_share_a_row_keep_their_own_loss(lengths, left):
    torch.manual_seed(len(lengths))
    sources, targets = torch.tensor([(9, 7), *lengths]).T[..., None]
    mask = (torch.arange(9) < sources).flip([1] * left)
    labels = torch.randint(3, VOCABULARY, (len(mask), 7)).masked_fill(torch.arange(7) >= targets, -100)
    labels[1, 0] = -100
    batch = {"input_ids": torch.randint(3, VOCABULARY, mask.shape), "attention_mask": mask, "labels": labels}
    assert_same(build("t5", 1), {name: x.to(DEVICE) for name, x in batch.items()})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("t5", {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
        ("t5", {"attn_implementation": "eager"}),
        ("longt5", {"encoder_attention_type": "transient-global", "global_block_size": 2}),
        ("fsmt", {"tgt_vocab_size": VOCABULARY + 8, "tie_word_embeddings": False}),
    ],
)
def test_other_configurations(family, settings):
    implementation = settings.pop("attn_implementation", None)
    model = build(family, **settings)
    model.set_attn_implementation(implementation) if implementation else None
    assert_same(model, make_batch())


@each_layout
@pytest.mark.parametrize("layout", ["one sentence", "no mask", "a hole in the source", "own decoder inputs"])
def test_any_batch(family, layout):
    model, batch = build(family), make_batch()
    if layout == "one sentence":
        batch = {name: x[1:2] for name, x in batch.items()}
    elif layout == "no mask":
        del batch["attention_mask"]
    elif layout == "a hole in the source":
        batch["attention_mask"][0, 2:5] = 0
    else:
        batch["decoder_input_ids"] = torch.randint_like(batch["labels"], 3, VOCABULARY)
        batch["decoder_attention_mask"] = torch.tensor([1, 1, 0, 1, 1, 1, 1], device=DEVICE).expand(4, -1)
    assert_same(model, batch)


def test_fsmts_own_shift_turns_padding_into_labels_which_count_as_they_do_in_the_stock_model():
    model, batch = build("fsmt"), make_batch("plain")
    batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(batch["labels"])
    assert_same(model, batch)


@pytest.mark.parametrize(
    ("family", "targets"), [("t5", ["v", "o", "lm_head"]), ("fsmt", ["q_proj", "v_proj"])]
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_with_lora(family, targets):
    config = LoraConfig(task_type="SEQ_2_SEQ_LM", r=2, target_modules=targets, init_lora_weights=False)
    assert_same(get_peft_model(build(family), config).train(), make_batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_gradient_checkpointing(reentrant):
    stock = build("t5")
    patched = patch(copy.deepcopy(stock))
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(stock, make_batch(), patched)


@each_layout
def test_the_constant_gets_the_sublayers_dropout(family):
    stock, batch = build(family), make_batch()
    for layer in stock.get_decoder().modules():
        if hasattr(layer, "EncDecAttention"):
            layer.dropout.p = 1.0
        elif hasattr(layer, "encoder_attn"):
            layer.dropout = 1.0
    expected = stock_loss(stock, **with_decoder_inputs(stock, batch))
    torch.testing.assert_close(patch(stock)(**batch).loss, expected)


@each_layout
def test_a_batch_without_targets_gives_zero_loss_and_gradients(family):
    model, batch = patch(build(family)), make_batch()
    loss = model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward()
    assert loss == 0
    assert not any(x.any() for x in gradients(model).values())


@each_layout
def test_it_generates_as_stock_and_can_be_pickled(family):
    stock, batch = build(family).eval(), make_batch()
    model = pickle.loads(pickle.dumps(patch(copy.deepcopy(stock))))
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    inputs |= {"max_length": 6, "num_beams": 2}
    assert torch.equal(model.generate(**inputs, teacher_nll=batch["teacher_nll"]), stock.generate(**inputs))


@pytest.mark.parametrize(
    ("family", "name"), [("t5", "decoder.block.1.layer.1.EncDecAttention"), ("fsmt", "model.decoder")]
)
def test_a_hook_that_would_be_skipped_is_refused(family, name):
    model = cfe.hf.patch(build(family))
    model.get_submodule(name).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=f"{name} has a hook"):
        model(**make_batch())
