"""A patched model computes what the stock model does when it is run twice."""

import copy
import inspect
import math
import pickle
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import cfe_core as cfe
from tests import oracle
from tests.oracle import DEVICE, INTERPRETED, KERNELS

FAMILIES = {
    "marian": (transformers.MarianConfig, transformers.MarianMTModel),
    "bart": (transformers.BartConfig, transformers.BartForConditionalGeneration),
    "mbart": (transformers.MBartConfig, transformers.MBartForConditionalGeneration),
    "m2m_100": (transformers.M2M100Config, transformers.M2M100ForConditionalGeneration),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*training in eval mode")
each_family = pytest.mark.parametrize("family", FAMILIES)
PAD, WIDTH, VOCABULARY = 1, 32, 53


def build(family, **settings):
    """A model with nothing left at zero or one, in float64 unless the fused kernels are under test."""
    config, kind = FAMILIES[family]
    shape = {"layers": 2, "attention_heads": 2, "ffn_dim": 48, "layerdrop": 0.0}
    defaults = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()}
    defaults |= {
        "vocab_size": VOCABULARY,
        "d_model": WIDTH,
        "max_position_embeddings": 20,
        "scale_embedding": True,
    }
    defaults |= {
        "pad_token_id": PAD,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
        "forced_eos_token_id": None,
    }
    model = kind(config(**defaults | {"dropout": 0.0, "attention_dropout": 0.0} | settings))
    with torch.no_grad():
        for tensor in (
            *filter(lambda x: x.requires_grad, model.parameters()),
            getattr(model, "final_logits_bias", None),
        ):
            if tensor is not None:
                tensor += 0.1 * torch.randn_like(tensor)
    fused = INTERPRETED or DEVICE.type == "cuda"
    return model.to(DEVICE, torch.float32 if fused else torch.float64).train()


def make_batch(objective="cfe"):
    mask = torch.arange(9) < torch.tensor([[9], [4], [6], [1]])
    counted = torch.arange(7) < torch.tensor([[5], [7], [1], [3]])
    labels = torch.randint(3, VOCABULARY, counted.shape).masked_fill(~counted, -100)
    batch = {
        "input_ids": torch.randint(3, VOCABULARY, mask.shape).masked_fill(~mask, PAD),
        "attention_mask": mask.long(),
        "labels": labels,
        # Far above or far below any NLL, so that no hinge is near its kink.
        "teacher_nll": torch.where(torch.rand(counted.shape) < 0.7, 0.5, 200.0).masked_fill(
            ~counted, math.nan
        ),
    }
    if objective == "plain":
        del batch["teacher_nll"]
    if objective == "groups":
        batch["groups"] = torch.tensor([0, 0, 1, 1, 1, 0, 0]).expand(4, -1)
        batch["teacher_nll"][:, 1] = math.inf
    return {name: x.to(DEVICE) for name, x in batch.items()}


def stock_loss(model, labels, teacher_nll=None, groups=None, **inputs):
    loss = oracle.cross_entropy(model(labels=labels, **inputs).logits, labels, 0.1)
    if teacher_nll is None:
        return loss
    ones = torch.ones(*inputs["input_ids"].shape, WIDTH, dtype=model.dtype, device=DEVICE)
    logits = model(labels=labels, encoder_outputs=(ones,), **inputs).logits
    return loss + oracle.hinge(logits, labels, teacher_nll, 0.2, groups)


def patch(model):
    return cfe.hf.patch(model, label_smoothing=0.1, margin=0.2)


def assert_same(stock, patched, batch):
    output, expected = patched(**batch), stock_loss(stock, **batch)
    assert (output.logits is None) == patched.training
    output.loss.backward()
    expected.backward()
    tolerance = (
        {"rtol": 1e-9, "atol": 1e-11} if stock.dtype == torch.float64 else {"rtol": 1e-3, "atol": 2e-5}
    )
    torch.testing.assert_close(output.loss, expected, **tolerance)
    torch.testing.assert_close(*(gradients(model) for model in (patched, stock)), **tolerance)


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_gradients_agree(model, stock):
    """In float32, each against its own norm."""
    ours, theirs = gradients(model), gradients(stock)
    assert ours.keys() == theirs.keys()
    for name, wanted in theirs.items():
        assert (ours[name] - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6, name


def assert_patch_changes_nothing(stock, batch):
    assert_same(stock, patch(copy.deepcopy(stock)), batch)


@each_family
@pytest.mark.parametrize("objective", ["plain", "cfe", "groups"])
def test_loss_and_gradients_equal_stock(family, objective):
    assert_patch_changes_nothing(build(family), make_batch(objective))


@each_family
@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["k_proj", "out_proj", "fc1", "lm_head"]], ids="-".join
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_with_lora(family, targets):
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM", r=2, target_modules=targets, init_lora_weights=False,
        modules_to_save=["encoder_attn_layer_norm"] * ("fc1" in targets) or None,
    )  # fmt: skip
    stock = get_peft_model(build(family), config).train()
    assert_patch_changes_nothing(stock, make_batch())
    assert any("encoder_attn" in name and x.any() for name, x in gradients(stock).items())


@each_family
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_with_gradient_checkpointing(family, reentrant):
    stock = build(family)
    patched, calls = patch(copy.deepcopy(stock)), []
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched.model.decoder.layers[0].fc1.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(stock, patched, make_batch())
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["marian", "mbart"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_checkpointing_replays_the_same_dropout(family):
    model = patch(build(family, dropout=0.2, attention_dropout=0.2, activation_dropout=0.2))
    checkpointed, batch = copy.deepcopy(model), make_batch()
    checkpointed.gradient_checkpointing_enable()
    for each in (model, checkpointed):
        torch.manual_seed(1)
        each(**batch).loss.backward()
    torch.testing.assert_close(gradients(checkpointed), gradients(model))


@pytest.mark.parametrize("family", ["marian", "bart", "mbart"])
@pytest.mark.parametrize("setting", ["dropout", "attention_dropout", "activation_dropout"])
def test_each_dropout_acts_where_the_stock_one_does(family, setting):
    # At a rate of 1 the draws no longer matter.
    batch = make_batch()
    if setting == "attention_dropout":
        del batch["teacher_nll"]  # the constant is this dropout's expectation, which a rate of 1 lacks
    stock = build(family, attn_implementation="eager", **{setting: 1.0})
    torch.testing.assert_close(patch(copy.deepcopy(stock))(**batch).loss, stock_loss(stock, **batch))


def test_each_pass_draws_its_own_dropout():
    model, seen = patch(build("marian", dropout=0.5)), []
    model.model.decoder.layers[0].register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    model(**make_batch())
    first, second = seen[0].chunk(2)
    assert len(first) == 16  # the labels, and no padding
    assert 0.4 < ((first == 0) != (second == 0)).float().mean() < 0.6


@each_family
def test_layer_drop(family):
    assert_patch_changes_nothing(build(family, encoder_layerdrop=1.0, decoder_layerdrop=1.0), make_batch())


@each_family
@pytest.mark.parametrize("layout", ["left padding", "no mask", "ignored prefix", "own decoder inputs"])
def test_any_padding(family, layout):
    batch = make_batch()
    if layout == "left padding":
        batch["input_ids"], batch["attention_mask"] = (
            batch["input_ids"].flip(1),
            batch["attention_mask"].flip(1),
        )
    elif layout == "no mask":
        del batch["attention_mask"]
    elif layout == "ignored prefix":
        batch["labels"][1, :2] = batch["labels"][0, 3] = -100
    else:
        batch["labels"], batch["teacher_nll"] = batch["labels"].flip(1), batch["teacher_nll"].flip(1)
        batch["decoder_input_ids"] = oracle.randint(VOCABULARY, 4, 7)
        batch["decoder_attention_mask"] = (batch["labels"] != -100).long()
    assert_patch_changes_nothing(build(family), batch)


def test_marian_with_two_vocabularies():
    model = build("marian", share_encoder_decoder_embeddings=False, decoder_vocab_size=VOCABULARY + 8)
    assert_patch_changes_nothing(model, make_batch())


@pytest.mark.parametrize("activation", ["relu", "gelu", "swish", "silu", "gelu_new"])
def test_every_activation(activation):
    assert_patch_changes_nothing(build("marian", activation_function=activation), make_batch())


@each_family
@pytest.mark.parametrize("name", ["", "activation_fn", "fc2", "self_attn_layer_norm"])
def test_a_hook_that_changes_a_layer_or_its_part_is_obeyed(family, name):
    model = build(family)
    for stack in (model.model.encoder, model.model.decoder):
        for layer in stack.layers:
            layer.get_submodule(name).register_forward_hook(lambda module, args, output: output * 1.5)
    assert_patch_changes_nothing(model, make_batch())


def test_a_hook_on_the_head_is_not_gone_around():
    model = build("marian")
    model.lm_head.register_forward_hook(lambda module, args, logits: logits / 2)
    assert_patch_changes_nothing(model, make_batch())


@each_family
def test_eval_mode_gives_the_same_loss_and_the_stock_logits(family):
    stock, batch = build(family, dropout=0.3).eval(), make_batch()
    patched = patch(copy.deepcopy(stock))
    assert_same(stock, patched, batch)
    output = patched(**batch)
    del batch["teacher_nll"]
    expected = stock(**batch, use_cache=False)
    assert output.keys() == expected.keys()
    assert torch.equal(output.logits, expected.logits)


@each_family
def test_under_autocast_it_is_as_accurate_as_stock(family):
    stock, batch = build(family).float(), make_batch()
    patched, exact = patch(copy.deepcopy(stock)), copy.deepcopy(stock).double()
    stock_loss(exact, **batch).backward()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        losses = patched(**batch).loss + stock_loss(stock, **batch)
    losses.backward()
    ours, theirs, wanted = (
        torch.cat([x.flatten() for x in gradients(m).values()]) for m in (patched, stock, exact)
    )
    assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()


def test_the_fused_kernels_do_the_work(monkeypatch):
    rows, norm = [], KERNELS.norm_forward

    def recording(x, residual, *others):
        rows.append((len(x), len(residual)))
        return norm(x, residual, *others)

    monkeypatch.setattr(KERNELS, "norm_forward", recording)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    patch(build("marian").float())(**make_batch())
    assert rows == [(20, 20)] * 4 + [(32, 32), (16, 32), (32, 32)] * 2


@pytest.mark.parametrize("training", [True, False])
def test_num_items_in_batch_divides_the_sum(training):
    model, batch = patch(build("bart")).train(training), make_batch()
    mean = model(**batch).loss
    for count in (40, torch.tensor(40)):
        torch.testing.assert_close(model(**batch, num_items_in_batch=count).loss, mean * 16 / 40)
    torch.testing.assert_close(model(**batch, return_dict=False)[0], mean)


@each_family
def test_a_batch_without_targets_gives_zero_loss_and_gradients(family):
    model, batch = patch(build(family)), make_batch()
    loss = model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    loss.backward()
    assert loss == 0
    assert all(x.grad is not None and not x.grad.any() for x in model.parameters() if x.requires_grad)


def test_generate_is_stock_and_ignores_the_teacher():
    stock, batch = build("marian").eval(), make_batch()
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"], "max_length": 8}
    extra = {"teacher_nll": batch["teacher_nll"], "groups": batch["labels"]}
    assert torch.equal(patch(copy.deepcopy(stock)).generate(**inputs, **extra), stock.generate(**inputs))


@each_family
def test_it_can_be_copied_pickled_and_saved_and_other_instances_stay_stock(family, tmp_path):
    model, batch = patch(build(family).float()), make_batch()
    expected = model(**batch).loss
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.save_pretrained(tmp_path)
    model.lm_head.weight.data.zero_()
    for twin in copies:
        torch.testing.assert_close(twin(**batch).loss, expected)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path).to(DEVICE).train()
    assert loaded.config.architectures == [FAMILIES[family][1].__name__]
    torch.testing.assert_close(stock_loss(loaded, **batch), expected)


def test_trainers_can_see_the_extra_inputs_in_the_signature():
    names = inspect.signature(patch(build("marian")).forward).parameters
    assert {"input_ids", "labels", "teacher_nll", "groups"} <= names.keys()


def test_without_labels_scores_are_an_error_and_training_warns_once():
    model, batch = patch(build("marian")), make_batch()
    batch["decoder_input_ids"] = batch.pop("labels").clamp(min=0)
    with pytest.raises(ValueError, match="move its label_smoothing_factor into patch"):
        model(**batch)
    del batch["teacher_nll"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert model(**batch).logits.shape == model(**batch).logits.shape == (4, 7, VOCABULARY)
    assert sum("training without labels" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_attentions": True}, "cannot take output_attentions"),
        ({"inputs_embeds": torch.zeros(4, 9, WIDTH)}, "cannot take inputs_embeds"),
        ({"attention_mask": torch.ones(4, 1, 9, 9)}, r"attention_mask must have shape \[4, 9\]"),
        ({"decoder_attention_mask": torch.zeros(4, 7)}, "decoder_attention_mask hides a position"),
        ({"attention_mask": torch.zeros(4, 9)}, "attention_mask hides a whole source"),
        ({"teacher_nll": torch.zeros(4, 6)}, r"teacher_nll must have shape \[4, 7\]"),
        ({"teacher_nll": None, "groups": torch.zeros(4, 7)}, "groups came without teacher_nll"),
        ({"input_ids": torch.ones(4, 21).long(), "attention_mask": None}, "has 20 positions"),
    ],
)
def test_what_the_packed_path_would_compute_differently_is_refused_by_name(change, message):
    change = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in change.items()}
    with pytest.raises(ValueError, match=message):
        patch(build("marian"))(**make_batch() | change)


def test_a_hook_that_would_be_skipped_is_refused_but_transformers_own_are_not():
    model, batch = patch(build("marian", attn_implementation="eager")), make_batch()
    assert len(model.eval()(**batch, output_attentions=True).cross_attentions) == 2
    assert model.train()(**batch).loss > 0
    model.model.decoder.layers[1].encoder_attn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"model\.decoder\.layers\.1\.encoder_attn has a hook"):
        model(**batch)


def test_a_model_made_from_a_patched_class_asks_to_be_patched():
    model, batch = patch(build("marian")), make_batch()
    twin = type(model)(model.config).to(DEVICE, model.dtype)
    twin.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="patch it again"):
        twin(**batch)
    torch.testing.assert_close(patch(twin)(**batch).loss, model(**batch).loss)


def test_other_models_are_refused():
    class Custom(transformers.MarianMTModel):
        def forward(self, **inputs):
            return super().forward(**inputs)

    with pytest.raises(ValueError, match="Custom has a forward of its own"):
        patch(Custom(build("marian").config))
    with pytest.raises(TypeError, match=r"patch supports MarianMTModel.* got Linear"):
        patch(torch.nn.Linear(2, 2))
