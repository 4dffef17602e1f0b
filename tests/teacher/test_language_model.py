import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cfe_core as cfe
from cfe_core.teacher import language_model as module
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.prefix_tree import FAMILIES
from tests.pretrained import translator
from tests.teacher.teachers import TEXTS, row_nll, saved, stock_nll, teacher_of
from tests.tokenizers import published, vocabulary

# Rows that part at their first, a middle and their last token, repeat, and continue one another.
ROWS = [[5, 6, 7, 8], [5, 6, 9], [9], [5, 6, 7, 8], [5, 6], [5, 6, 7, 9], [5, 6, 7, 8, 3, 4, 5, 6], [4, 6, 7]]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(published("gpt2", tmp_path_factory.mktemp("tokenizer")))


def two_layers(tokenizer, model_type="llama", **options):
    """The second layer shows what the first did at the nodes that predict nothing of a row's own."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type not in ("gpt2", "bloom"):
        shape |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 0}
    config = AutoConfig.for_model(model_type, initializer_range=0.3, **shape, **ids, **options)
    return Teacher(AutoModelForCausalLM.from_config(config), tokenizer, model_type)


def shapes_of(teacher):
    """Fills with the shapes of each call's inputs and logits, from after the look at the head."""
    list(teacher.nll([[1]]))
    shapes = []
    teacher.model.register_forward_hook(
        lambda _, __, inputs, output: shapes.append((inputs["input_ids"].shape, output.logits.shape)),
        with_kwargs=True,
    )
    return shapes


def assert_stock(teacher, rows, model=None):
    results = {index: nll for batch in teacher.nll(rows) for index, nll in batch.items()}
    for index, row in enumerate(rows):
        assert results[index] == pytest.approx(
            row_nll(model or teacher.model, teacher.start_id, row), abs=2e-4
        )


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_tree_gives_the_stock_nll_from_one_node_for_each_distinct_prefix(model_type, tokenizer):
    teacher = two_layers(tokenizer, model_type, **EXPERTS if model_type == "qwen3_moe" else {})
    shapes = shapes_of(teacher)
    assert_stock(teacher, ROWS)
    assert shapes[0][0] == (1, len({tuple(row[:end]) for row in ROWS for end in range(len(row))}))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": 3}),
        ("gemma3_text", {"sliding_window": 4}),
        ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
        ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("bloom", {}),  # ALiBi
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),  # tokens meet outside attention
    ],
)
def test_other_arithmetic_is_the_stock_model_s_too(model_type, options, tokenizer):
    teacher = two_layers(tokenizer, model_type, **options)
    teacher.model.set_attn_implementation("eager")
    assert_stock(teacher, ROWS)


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=9), max_size=12), st.integers(1, 30))
def test_any_rows_in_batches_of_any_size(tokenizer, rows, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "CPU_BATCH_TOKENS", size)
        assert_stock(two_layers(tokenizer), rows)


def test_long_rows_that_share_much(tokenizer):
    opening = torch.randint(100, (300,)).tolist()
    assert_stock(two_layers(tokenizer), [opening, opening[:140] + opening[::2], [*opening[:290], 7, 8]])


def test_a_patched_model_teaches_and_any_model_is_left_as_it_was(tokenizer):
    teacher = two_layers(tokenizer)
    config = teacher.model.config.to_dict(), teacher.model.config._attn_implementation
    cfe.hf.patch(teacher.model)
    assert_stock(teacher, ROWS, two_layers(tokenizer).model)
    assert (teacher.model.config.to_dict(), teacher.model.config._attn_implementation) == config


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_plain_head_makes_no_logits(model_type, tokenizer):
    teacher = two_layers(tokenizer, model_type)
    shapes = shapes_of(teacher)
    list(teacher.nll(ROWS))
    assert [logits.numel() for _, logits in shapes] == [0]


@pytest.mark.parametrize("tied", [False, True])
def test_a_teacher_split_over_devices_makes_none_either(tied, tokenizer, tmp_path):
    pytest.importorskip("accelerate")
    whole = two_layers(tokenizer, tie_word_embeddings=tied)
    places = {"model.layers.0": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    split = Teacher.load(saved(whole, tmp_path), dtype=torch.float32, device_map=places)
    shapes = shapes_of(split)
    assert_stock(split, ROWS, whole.model)
    assert split.model.lm_head.weight.is_meta
    assert [(inputs[0], logits.numel()) for inputs, logits in shapes] == [(1, 0)]


def test_a_hook_on_the_head_is_obeyed(tokenizer):
    teacher = two_layers(tokenizer)
    teacher.model.lm_head.register_forward_hook(lambda _, __, logits: logits / 2)
    assert_stock(teacher, ROWS)


@pytest.mark.parametrize(("rank", "cards"), [(0, [0, 2, 4]), (1, [1, 3, 5])])
def test_ranks_split_the_teacher_over_cards_of_their_own(rank, cards, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.setattr(module, "default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (9, 11))
    assert module._placement(None) == (torch.device("cuda", rank), {"device_map": None})
    assert module._placement("auto")[1]["max_memory"] == dict.fromkeys(cards, 9)


def test_mean_nll_is_the_stock_mean_and_a_repeated_text_is_read_once(tokenizer, monkeypatch):
    monkeypatch.setattr(module, "WINDOW", 5)
    teacher, texts = two_layers(tokenizer, "bloom"), [*TEXTS, "", *TEXTS[::-1]]
    shapes = shapes_of(teacher)
    means = teacher.mean_nll(texts)
    assert sum(inputs[0] for inputs, _ in shapes) == len(set(texts))
    assert means.dtype == np.float64
    assert means == pytest.approx([stock_nll(teacher, text).mean() for text in texts], abs=1e-4)
    assert teacher.mean_nll([]).shape == (0,)


def test_a_text_past_the_context_is_named(tokenizer):
    teacher = two_layers(tokenizer, "gpt2", n_positions=16)
    assert teacher.mean_nll(["#" * 15]) == pytest.approx([stock_nll(teacher, "#" * 15).mean()], abs=1e-4)
    with pytest.raises(ValueError, match=r"text 2 .* is 17 tokens .* reads 16"):
        teacher.mean_nll(["a", "#" * 16])


def test_a_tokenizer_that_outgrows_its_model_is_refused(tokenizer):
    teacher = two_layers(tokenizer)
    teacher.model.resize_token_embeddings(100)
    with pytest.raises(ValueError, match="embeddings for 100 tokens"):
        teacher.mean_nll(TEXTS)


def test_a_model_that_reads_ahead_is_no_teacher(tokenizer, tmp_path):
    translator(vocabulary("learnt", tmp_path)).save_pretrained(tmp_path / "learnt")
    with pytest.raises(ValueError, match="not a causal language model"):
        Teacher.load(tmp_path / "learnt")
    with pytest.raises(ValueError, match="not a causal language model"):
        two_layers(tokenizer, "gemma3_text", use_bidirectional_attention=True)


def test_a_checkpoint_without_a_head_is_no_teacher(tmp_path):
    teacher_of("llama", tmp_path).model.model.save_pretrained(tmp_path / "llama")
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as lm_head\.weight"):
        Teacher.load(tmp_path / "llama")


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="custom code"):
        Teacher.load(tmp_path)
    assert not (tmp_path / "ran").exists()
