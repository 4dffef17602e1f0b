from cfe_core.demo.corpus import pairs


def test_pairs_are_distinct_seeded_and_of_moderate_length():
    corpus = pairs(3000, seed=0)
    assert corpus == pairs(3000, seed=0) != pairs(3000, seed=1)
    assert len({german for german, _ in corpus}) == len({english for _, english in corpus}) == 3000
    assert all(6 <= len(text.split()) <= 16 for pair in corpus for text in pair)


def test_german_declines_by_gender_and_case():
    german = " ".join(german for german, _ in pairs(20_000, seed=0))
    for right in (
        "ein junger Mann",
        "das kluge Kind",
        "einen roten Hut",
        "ein neues Buch",
        "der alten Kirche",
    ):
        assert right in german
    for wrong in ("ein junge Mann", "die Kind", "ein roter Hut", "vor die Kirche", "weil hat"):
        assert wrong not in german
