"""CFE on a model that the user already has, from its folder to its translations."""

import json
import os

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from cfe_core.data.batches import Batches
from cfe_core.data.prepare import prepare
from cfe_core.evaluate.decoding import load_translator, search
from cfe_core.train import Recipe
from cfe_core.train.models import set_decoding
from tests.checkpoints import LAYOUTS, checkpoint
from tests.commands import output, run
from tests.pretrained import language_model, write_lines
from tests.tokenizers import GERMAN, LANGUAGES, published

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SETTINGS = "dropout=0 learning_rate=0.02 warmup_steps=4 decay_steps=70 log_every=1 beam=2 precision=float32"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stock(folder, **languages):
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder, **languages)


def rows_of(ids, mask):
    return sorted(row[keep].tolist() for row, keep in zip(ids, mask.bool(), strict=True))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_checkpoint_goes_through_every_command_with_its_own_ids(layout, tmp_path, monkeypatch):
    if layout == "mbart50":
        pytest.importorskip("google.protobuf")
    folder, sources, targets = (
        checkpoint(layout, tmp_path),
        ["Der Mann sucht.", "Ein Bäcker"],
        ["The man looks.", "A baker"],
    )
    if layout == "marian-tags":
        sources = [f">>eng<< {sources[0]}", f">>fra<< {sources[1]}"]
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(layout, ()), strict=False))
    options = "--source-lang {src_lang} --target-lang {tgt_lang}".format(**languages) if languages else ""
    write_lines(tmp_path / "source", sources)
    write_lines(tmp_path / "target", targets)
    language_model(420).save_pretrained(published("gpt2", tmp_path))
    batches, load = [], Batches.load
    monkeypatch.setattr(Batches, "load", lambda *x: batches.append(load(*x)) or batches[-1])

    output(f"prepare --source source --target target --out data --tokenizer {layout} {options}")
    output("score data --teacher gpt2")
    settings = " ".join(f"--set {setting}" for setting in SETTINGS.split())
    output(f"train tiny-cfe --data data --init {layout} --out run --max-steps 25 {settings}")
    translations = output("translate run", sources)

    # The first step read what the stock model reads, and had its loss.
    model, tokenizer = stock(folder, **languages)
    batch = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    labels, seen = batch.pop("labels"), []
    labels[labels == tokenizer.pad_token_id] = -100
    model.get_decoder().register_forward_pre_hook(lambda *x: seen.append(x[2]["input_ids"]), with_kwargs=True)
    logits = model(**batch, labels=labels).logits
    ends = labels == tokenizer.eos_token_id
    trained = ends.cumsum(1) - ends.long() == 0  # mBART-25 has a tag after the end, which is never generated
    first = batches[0]

    def sentences(ids, text):
        starts = (text.positions == 0).nonzero()[1:, 0].tolist()
        return sorted(row.tolist() for row in ids.tensor_split(starts)[:2])

    assert sentences(first.source.ids, first.source) == rows_of(batch.input_ids, batch.attention_mask)
    assert sentences(first.decoder.ids, first.decoder) == rows_of(seen[0], trained)
    assert sentences(first.labels, first.decoder) == rows_of(labels, trained)
    log = [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]
    smoothing = 0.1 * logits.shape[-1] / (logits.shape[-1] - 1)
    loss = torch.nn.functional.cross_entropy(logits[trained], labels[trained], label_smoothing=smoothing)
    assert log[0]["mle"] == pytest.approx(loss.item(), rel=1e-5)
    assert log[-1]["mle"] < log[0]["mle"] - 1
    assert "hinge" in log[0]

    # Plain transformers needs no arguments for the result, and opens a translation as training did.
    model, tokenizer = stock("run/best")
    assert tokenizer(sources, padding=True).input_ids == batch.input_ids.tolist()
    generated, opening = model.generate(**batch), 2 if layout in ("nllb", "mbart50") else 1
    assert torch.equal(generated[:, :opening], seen[0][:, :opening])
    assert translations == tokenizer.batch_decode(generated, skip_special_tokens=True) != ["", ""]


@pytest.mark.parametrize(("layout", "option"), [("nllb", "forced_bos"), ("mbart25", "decoder_start")])
def test_a_published_model_translates_as_it_is_once_it_is_told_the_languages(layout, option, tmp_path):
    source, target = LANGUAGES[layout]
    model, tokenizer = stock(checkpoint(layout, tmp_path), src_lang=source)
    tag = {f"{option}_token_id": tokenizer.convert_tokens_to_ids(target)}
    expected = model.generate(**tokenizer(GERMAN[0], return_tensors="pt"), **tag, max_length=128, num_beams=1)
    command = f"translate {layout} --beam 1 --source-lang {source}"
    assert output(f"{command} --target-lang {target}", GERMAN[:1]) == [
        tokenizer.decode(expected[0], skip_special_tokens=True)
    ]
    assert "give --target-lang" in run(command)[2]


def test_the_tag_of_a_multilingual_marian_opens_every_part(tmp_path):
    folder = checkpoint("marian-tags", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def inputs(line, **language):
        (parts,) = search(*load_translator(folder, **language)).read([line], None)
        return [part.frame(part.tokens) for part in parts]

    long = " ".join(GERMAN[:20])
    expected = tokenizer([f">>fra<< {line}" for line in GERMAN[:20]]).input_ids
    assert inputs(f">>fra<< {long}") == inputs(long, target_lang="fra") == expected
    assert inputs(f">>fra<< {GERMAN[0]}", target_lang="eng") == expected[:1]
    assert inputs(">>fra<<") == []
    assert max(map(len, inputs(">>fra<< " + "x" * 127 * 5))) <= 128
    with pytest.raises(ValueError, match="tags eng, fra, and not fr"):
        load_translator(folder, target_lang="fr")


def test_prepare_tags_the_sources_of_a_multilingual_marian_and_the_run_remembers_the_tag(tmp_path):
    folder, lines = checkpoint("marian-tags", tmp_path), [GERMAN[0], f">>eng<< {GERMAN[1]}", " "]
    file = write_lines(tmp_path / "text", lines)
    store = prepare([file], [file], tmp_path / "data", tokenizer=folder, target_lang="fra").store
    expected = AutoTokenizer.from_pretrained(folder)([f">>fra<< {lines[0]}", lines[1]]).input_ids
    assert [store.source[index].tolist() for index in range(len(store))] == expected
    store.vocabulary.save(folder)
    assert load_translator(folder)[1].source.encode(lines[:1]) == expected[:1]


@pytest.mark.parametrize("layout", ["marian-two", "mbart50"])
def test_a_generation_config_cannot_make_training_start_from_another_token(layout, tmp_path):
    pytest.importorskip("google.protobuf")
    model, ours = load_translator(checkpoint(layout, tmp_path), *LANGUAGES.get(layout, ()))
    labels = torch.tensor(ours.target.encode(["A baker"]))
    expected = model.prepare_decoder_input_ids_from_labels(labels)[0, 0]
    model.generation_config.update(decoder_start_token_id=7, max_new_tokens=5)
    set_decoding(model, Recipe(), ours, longest_target=20)
    saved = model.generation_config
    assert (saved.decoder_start_token_id, saved.max_length, saved.max_new_tokens) == (expected, 128, None)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("damage", ["code", "cut short", "empty", "other shape"])
def test_weights_that_cannot_be_read_are_refused_in_a_line_and_run_no_code(damage, tmp_path):
    file = checkpoint("marian-two", tmp_path) / "pytorch_model.bin"
    if damage in ("code", "other shape"):
        torch.save(
            {"model.encoder.embed_tokens.weight": Payload() if damage == "code" else torch.ones(2, 2)}, file
        )
    else:
        file.write_bytes(file.read_bytes()[: 0 if damage == "empty" else 9000])
    status, _, error = run("translate marian-two", GERMAN[:1])
    assert (status, error.splitlines()[-1].startswith("error: "), "marian-two" in error) == (1, True, True)
    assert not (tmp_path / "ran").exists()
