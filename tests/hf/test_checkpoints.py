"""Published checkpoints, patched, give their stock loss and gradients. Each needs to be downloaded."""

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

import cfe_core as cfe
from tests import oracle
from tests.hf.calls import ATTENTION, kernel_calls
from tests.hf.test_causal import padded
from tests.hf.test_patch import gradients
from tests.oracle import DEVICE

PAIRS = {
    "Der Zug kommt heute spät.": "The train is late today.",
    "Guten Morgen!": "Good morning!",
    "Es regnet seit Montag.": "It has been raining since Monday.",
}
NO_DROPOUT = {
    "facebook/bart-large-cnn": ("dropout", "attention_dropout", "activation_dropout"),
    "google-t5/t5-small": ("dropout_rate",),
    "HuggingFaceTB/SmolLM2-135M": (),
    "openai-community/gpt2": ("resid_pdrop", "embd_pdrop", "attn_pdrop"),
}


def cfe_problem(model, tokenizer):
    examples = [tokenizer(source, text_target=target) for source, target in PAIRS.items()]
    batch = transformers.DataCollatorForSeq2Seq(tokenizer)(examples).to(DEVICE)
    ones = torch.ones(*batch["input_ids"].shape, model.config.d_model, device=DEVICE)
    logits, labels = model(**batch, encoder_outputs=(ones,)).logits, batch["labels"]
    scores = oracle.teacher_for(logits, labels)
    loss = oracle.cross_entropy(model(**batch).logits, labels, 0.1) + oracle.hinge(logits, labels, scores)
    return loss, {**batch, "teacher_nll": scores}


def causal_problem(model, tokenizer):
    ids = [torch.tensor(tokenizer.encode(" ".join(pair)), device=DEVICE) for pair in PAIRS.items()]
    pairs = [(x, x.masked_fill(torch.arange(len(x), device=DEVICE) < 5, -100)) for x in ids]
    # In float32, the rounding of torch's own cross-entropy can move GPT-2's gradients by several percent.
    logits = torch.cat([model(ids[None], use_cache=False).logits[0, :-1] for ids, _ in pairs]).double()
    return oracle.cross_entropy(logits, torch.cat([labels[1:] for _, labels in pairs]), 0.1), padded(pairs)


@pytest.mark.parametrize("name", NO_DROPOUT)
def test_a_real_checkpoint(name, monkeypatch):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not downloaded")
    local = {"local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(name, **local, **dict.fromkeys(NO_DROPOUT[name], 0.0))
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model = kind.from_pretrained(name, config=config, dtype=torch.float32, **local).to(DEVICE).train()
    problem = cfe_problem if config.is_encoder_decoder else causal_problem
    expected, batch = problem(model, transformers.AutoTokenizer.from_pretrained(name, **local))
    expected.backward()
    wanted = gradients(model)
    model.zero_grad()

    monkeypatch.setattr("cfe_core.hf.loss._CACHED", float("inf"))  # the fused loss, though the batch is small
    with kernel_calls() as calls:
        loss = cfe.hf.patch(model, label_smoothing=0.1)(**batch).loss
        loss.backward()
    assert calls and (ATTENTION in calls) == ("t5" not in name)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    whole = torch.stack([x.norm() for x in wanted.values()]).norm()
    for part, ours in gradients(model).items():  # a key's bias has no gradient but for rounding
        assert ours.sub_(wanted[part]).norm() <= 1e-3 * wanted.pop(part).norm() + 1e-7 * whole, part
    assert not wanted
