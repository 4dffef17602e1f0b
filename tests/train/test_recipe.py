from dataclasses import replace

import pytest

from cfe_core.train import Recipe


def test_base_is_the_papers_model_and_the_cfe_recipes_extend_theirs():
    base = Recipe.load("base")
    assert (base.width, base.layers, base.batch_tokens, base.beam, base.patience) == (512, 6, 3584, 6, 20)
    assert (Recipe.load("base-cfe").objective, Recipe.load("base-cfe").patience) == ("cfe", 10)
    assert (Recipe.load("tiny-cfe").objective, Recipe.load("tiny-cfe").width) == ("cfe", 128)


def test_a_file_extends_a_recipe_and_settings_change_it(tmp_path):
    (tmp_path / "parent.toml").write_text('extends = "tiny"\nheads = 2\nbeam = 3\n')
    (tmp_path / "mine.toml").write_bytes(b'\xef\xbb\xbfextends = "parent.toml"\r\nbeam = 2\r\n')
    recipe = Recipe.load(tmp_path / "mine.toml", ["hinge=sentence", "learning_rate = 1e-2", "seed=3"], seed=4)
    assert (recipe.width, recipe.heads, recipe.beam) == (128, 2, 2)
    assert (recipe.hinge, recipe.learning_rate, recipe.seed) == ("sentence", 0.01, 4)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("learnin_rate=1", "no key 'learnin_rate': the nearest is 'learning_rate'"),
        ("width=1.5", "width must be a whole number"),
        ("dropout=high", "dropout must be a number"),
        ("dropout=1", "dropout must be at least 0 and below 1"),
        ("learning_rate=nan", "learning_rate must be a number"),
        ("accumulate=0", "accumulate must be above 0"),
        ("precision=float16", "precision must be one of auto, bfloat16, float32"),
        ("row_length=2000000", "row_length must be from 8 to 1,048,576"),
        ("heads=7", "must be a multiple of its heads"),
        ("width", "a setting is key=value"),
    ],
)
def test_a_bad_setting_is_named(setting, message):
    with pytest.raises(ValueError, match=message):
        Recipe.load("base", [setting])


def test_an_unknown_recipe_lists_the_shipped_ones():
    with pytest.raises(ValueError, match=r"neither a file nor one of base, base-cfe, e3, .*, tiny, tiny-cfe"):
        Recipe.load("huge")


def test_schedules():
    root, line = (Recipe(learning_rate=1.0, warmup_steps=100, decay_steps=steps) for steps in (0, 300))
    assert [root.learning_rate_at(step) for step in (1, 100, 400)] == pytest.approx([0.01, 1, 0.5])
    assert [line.learning_rate_at(step) for step in (50, 200, 900)] == pytest.approx([0.5, 0.5, 0.01])
    assert [replace(line, max_steps=end).learning_rate_at(200) for end in (250, 500)] == [0.5, 0.75]
