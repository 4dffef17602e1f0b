"""Each objective equals a plain version on a stock model, a sentence at a time, given the same draws."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cfe_core.data.batches import Batches
from cfe_core.data.scores import Scores
from cfe_core.data.store import Sentences
from cfe_core.hf import patch
from cfe_core.train import Recipe, objectives
from cfe_core.train.objectives import OBJECTIVES, Context
from tests.hf.test_patch import VOCABULARY, build, each_family, gradients
from tests.oracle import DEVICE

START, MARGIN, STEP, HORIZON = 2, 0.2, 66, 100
LENGTHS = [(4, 7), (9, 1), (1, 12), (6, 5), (3, 2), (5, 12)]


def tensor(values):
    return torch.as_tensor(np.asarray(values), device=DEVICE)


class Sentence:
    """One pair on a stock model, and its rows among the batch's."""

    def __init__(self, model, data, index):
        self.model, self.rows = model, data.target.span(index)
        self.labels = tensor(data.target[index])
        self.inputs = F.pad(self.labels[:-1], (1, 0), value=START)
        self.memory = model.get_encoder()(tensor(data.source[index])[None]).last_hidden_state
        self.decoder = model.get_decoder()

    def states(self, embedded=None, memory=None):
        """`embedded` is what the decoder's embedding module would have given."""
        embedded = self.decoder.embed_tokens(self.inputs) if embedded is None else embedded
        with self.decoder.embed_tokens.register_forward_hook(lambda *_: embedded[None]):
            memory = self.memory if memory is None else memory
            ids = torch.full_like(self.inputs, START)[None, : len(embedded)]
            return self.decoder(ids, encoder_hidden_states=memory, use_cache=False).last_hidden_state[0]

    def logits(self, states):
        return self.model.lm_head(states) + getattr(self.model, "final_logits_bias", 0)

    def loss(self, states, skip=0):
        return F.cross_entropy(self.logits(states), self.labels[skip:], label_smoothing=0.1, reduction="sum")

    def fluency(self):
        states = self.states(memory=torch.ones_like(self.memory))
        return F.cross_entropy(self.logits(states), self.labels, reduction="none")

    def fluency_as_printed(self):
        def equation_3(attention, arguments, keywords, _):
            (hidden,) = arguments or [keywords["hidden_states"]]
            heads = attention.q_proj(hidden).unflatten(-1, (attention.num_heads, -1))
            return attention.out_proj((heads / math.sqrt(heads.shape[-1])).softmax(-1).flatten(-2)), None

        hooks = [
            x.encoder_attn.register_forward_hook(equation_3, with_kwargs=True) for x in self.decoder.layers
        ]
        nll = self.fluency()
        for hook in hooks:
            hook.remove()
        return nll


def plain_tx(pair, teacher, draws):
    return pair.loss(pair.states())


def plain_cfe(pair, teacher, draws):
    return pair.loss(pair.states()) + (MARGIN + pair.fluency() - teacher).relu().sum()


def plain_sentence_hinge(pair, teacher, draws):
    return pair.loss(pair.states()) + (MARGIN + pair.fluency().sum() - teacher.sum()).relu()


def plain_printed(pair, teacher, draws):
    return pair.loss(pair.states()) + (MARGIN + pair.fluency_as_printed() - teacher).relu().sum()


def plain_no_cl(pair, teacher, draws):
    return pair.loss(pair.states()) + pair.fluency().sum()


def plain_ss(pair, teacher, draws):
    keep = 20_000 / (20_000 + math.exp(STEP / HORIZON * 300_000 / 20_000))
    predicted, inputs = pair.logits(pair.states()).argmax(1), pair.inputs.clone()
    for position in range(1, len(inputs)):
        if draws[position] >= keep:
            inputs[position] = predicted[position - 1]
    return pair.loss(pair.states(pair.decoder.embed_tokens(inputs)))


def plain_cass(pair, teacher, draws):
    states, embed = pair.states(), pair.decoder.embed_tokens
    chances, inputs = pair.logits(states).softmax(1).detach(), list(embed(pair.inputs))
    for position in range(1, len(inputs)):
        confidence = chances[position, pair.labels[position]]
        if confidence > objectives.SURE:
            inputs[position] = embed(pair.labels[int(draws[position] * len(inputs))])
        elif confidence >= objectives.UNSURE:
            inputs[position] = chances[position - 1] @ embed(torch.arange(VOCABULARY, device=DEVICE))
    return pair.loss(states) + pair.loss(pair.states(torch.stack(inputs)))


def plain_tfn(pair, teacher, draws):
    states = pair.states()
    if len(states) == 1:
        return pair.loss(states)
    # The stock decoder would scale these as embeddings, and give them the positions from 0.
    scale = pair.decoder.embed_scale if pair.model.config.model_type == "marian" else 1
    positions = pair.decoder.embed_positions
    seen = []
    with positions.register_forward_hook(lambda _, __, table: seen.append(table)):
        pair.states()
    with positions.register_forward_hook(lambda *_: seen[0][..., 1:, :]):
        ahead = pair.states(states[:-1] / scale)
    return pair.loss(states) + 0.4 * pair.loss(ahead, skip=1)


CASES = {
    "tx": (plain_tx, {}),
    "cfe": (plain_cfe, {"objective": "cfe"}),
    "sentence hinge": (plain_sentence_hinge, {"objective": "cfe", "hinge": "sentence"}),
    "as printed": (plain_printed, {"objective": "cfe", "second_pass": "printed"}),
    "no-cl": (plain_no_cl, {"objective": "no-cl"}),
    "ss": (plain_ss, {"objective": "ss", "horizon": HORIZON}),
    "cass": (plain_cass, {"objective": "cass"}),
    "tfn": (plain_tfn, {"objective": "tfn"}),
}


def corpus(recipe):
    generator = np.random.default_rng(0)
    source, target = (
        Sentences(generator.integers(3, VOCABULARY, sum(x)), np.cumsum([0, *x]))
        for x in zip(*LENGTHS, strict=True)
    )
    nll = generator.choice(np.float32([0.5, 40]), len(target.tokens), p=[0.85, 0.15])
    scores = {"cfe": Scores("teacher", nll), "no-cl": Scores("none", 0 * nll)}.get(recipe.objective)
    return Batches(source, target, 48, START, scores, recipe.hinge == "sentence"), tensor(nll)


def compute(model, recipe, data):
    """The objective's parts, and the uniform draws that it had."""
    batch, tokens = data.load(np.arange(len(LENGTHS)), DEVICE), len(data.target.tokens)
    assert len(batch.labels) > tokens  # so there is padding to get wrong
    torch.manual_seed(1)
    draws = torch.rand(len(batch.labels), device=DEVICE)
    torch.manual_seed(1)
    return OBJECTIVES[recipe.objective](model, batch, Context(recipe, tensor(tokens), tensor(STEP))), draws


@each_family
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_a_plain_version(monkeypatch, family, case):
    # An untrained model is sure of nothing, and each of CASS's three kinds of input should occur.
    monkeypatch.setattr(objectives, "UNSURE", 0.008)
    monkeypatch.setattr(objectives, "SURE", 0.02)
    monkeypatch.setattr(objectives, "_LOGITS", 10 * VOCABULARY)
    monkeypatch.setattr("cfe_core.hf.tables._SMALLEST", 0)
    plain, settings = CASES[case]
    stock, recipe = build(family), Recipe(**settings)
    ours, (data, teacher) = patch(copy.deepcopy(stock), label_smoothing=0.1, margin=MARGIN), corpus(recipe)
    parts, draws = compute(ours, recipe, data)
    pairs = [Sentence(stock, data, index) for index in range(len(LENGTHS))]
    expected = sum(plain(x, teacher[x.rows], draws[x.rows]) for x in pairs) / len(teacher)
    (parts["loss"] + expected).backward()

    if case == "cass":
        chances = [x.logits(x.states()).softmax(1).gather(1, x.labels[:, None])[1:] for x in pairs]
        assert set(torch.bucketize(torch.cat(chances), tensor([0.008, 0.02])).flatten().tolist()) == {0, 1, 2}
    if "gold_share" in parts:
        assert 0.25 < parts["gold_share"] < 0.85
    exact = stock.dtype == torch.float64
    tolerance = {"rtol": 1e-9, "atol": 1e-11} if exact else {"rtol": 1e-3, "atol": 2e-5}
    torch.testing.assert_close(parts["loss"], expected, **tolerance)
    torch.testing.assert_close(gradients(ours), gradients(stock), **tolerance)


def test_cass_keeps_a_gold_input_only_below_a_confidence_of_nine_tenths():
    model, recipe = patch(build("marian")), Recipe(objective="cass")
    data, _ = corpus(recipe)
    data.target.tokens[:] = 7
    model.lm_head.weight.data.zero_()
    shares = []
    for confidence in (0.899, 0.901):
        model.final_logits_bias.zero_()[0, 7] = math.log(confidence / (1 - confidence) * (VOCABULARY - 1))
        shares.append(compute(model, recipe, data)[0]["gold_share"].item())
    assert shares == pytest.approx([1, len(LENGTHS) / len(data.target.tokens)])
