"""A toy German-English corpus, from a model-written grammar.

The German has three genders, three cases, the verb in second place, participles at the end of the clause
and verb-final subordinate clauses, so a translator has to reorder and not only to substitute.
"""

import random

Phrase = tuple[str, str]  # German, English


def _table(text: str) -> list[list[str]]:
    """Entries separated by commas, their fields by slashes."""
    return [entry.strip().split("/") for entry in text.split(",")]


# gender/German/English
AGENTS = _table("""
    m/Mann/man, m/Lehrer/teacher, m/Arzt/doctor, m/Koch/cook, m/Fischer/fisherman, m/Bäcker/baker,
    m/König/king, m/Maler/painter, m/Gärtner/gardener, m/Onkel/uncle, f/Frau/woman, f/Königin/queen,
    f/Tänzerin/dancer, f/Sängerin/singer, f/Tante/aunt, f/Schwester/sister, f/Pilotin/pilot,
    f/Richterin/judge, n/Kind/child, n/Mädchen/girl
""")
THINGS = _table("""
    m/Tisch/table, m/Stuhl/chair, m/Schlüssel/key, m/Hut/hat, m/Korb/basket, m/Koffer/suitcase,
    m/Spiegel/mirror, m/Mantel/coat, m/Regenschirm/umbrella, f/Lampe/lamp, f/Tasche/bag, f/Flasche/bottle,
    f/Uhr/clock, f/Geige/violin, f/Kiste/box, f/Tasse/cup, f/Leiter/ladder, n/Buch/book, n/Fahrrad/bicycle,
    n/Bild/picture, n/Boot/boat, n/Kleid/dress, n/Messer/knife, n/Kissen/pillow
""")
PLACES = _table("""
    m/Bahnhof/station, m/Turm/tower, m/Garten/garden, m/Markt/market, f/Kirche/church, f/Schule/school,
    f/Brücke/bridge, f/Mühle/mill, n/Haus/house, n/Schloss/castle, n/Museum/museum
""")
# German stem/English
TRAITS = _table("""
    jung/young, alt/old, müd/tired, klug/clever, freundlich/friendly, traurig/sad, reich/rich, arm/poor,
    mutig/brave, hungrig/hungry, stolz/proud, glücklich/happy
""")
LOOKS = _table("""
    rot/red, blau/blue, grün/green, gelb/yellow, schwarz/black, weiß/white, klein/small, groß/big, neu/new,
    alt/old, schön/beautiful, schmutzig/dirty
""")
# present/participle/English present/English past
VERBS = _table("""
    kauft/gekauft/buys/bought, verkauft/verkauft/sells/sold, findet/gefunden/finds/found,
    sieht/gesehen/sees/saw, trägt/getragen/carries/carried, versteckt/versteckt/hides/hid,
    malt/gemalt/paints/painted, repariert/repariert/repairs/repaired, verliert/verloren/loses/lost,
    putzt/geputzt/cleans/cleaned, braucht/gebraucht/needs/needed, holt/geholt/fetches/fetched
""")
PREPOSITIONS = _table("vor/in front of, hinter/behind, neben/next to")
TIMES = _table("""
    heute/today, am Morgen/in the morning, am Abend/in the evening, am Montag/on Monday, im Winter/in winter
""")
CONJUNCTIONS = _table("weil/because, obwohl/although, während/while")

# By case, then gender: the definite article, the indefinite one, and the adjective's ending after each.
DECLENSION = {
    "nominative": {"m": "der ein e er", "f": "die eine e e", "n": "das ein e es"},
    "accusative": {"m": "den einen en en", "f": "die eine e e", "n": "das ein e es"},
    "dative": {"m": "dem einem en en", "f": "der einer en en", "n": "dem einem en en"},
}


def pairs(count: int, seed: int) -> list[tuple[str, str]]:
    """`count` distinct German sentences of 6 to 16 words, each with its one English translation."""
    generator = random.Random(seed)
    found: dict[str, str] = {}
    while len(found) < count:
        german, english = (_finish(text) for text in _sentence(generator))
        if all(6 <= len(text.split()) <= 16 for text in (german, english)):
            found[german] = english
    return list(found.items())


def _noun_phrase(
    generator: random.Random, nouns: list[list[str]], adjectives: list[list[str]], case: str
) -> Phrase:
    gender, german, english = generator.choice(nouns)
    indefinite = generator.random() < 0.4
    article, ending = DECLENSION[case][gender].split()[indefinite::2]
    if generator.random() < 0.45:
        stem, adjective = generator.choice(adjectives)
        german, english = f"{stem}{ending} {german}", f"{adjective} {english}"
    english_article = ("an" if english[0] in "aeiou" else "a") if indefinite else "the"
    return f"{article} {german}", f"{english_article} {english}"


def _clause(generator: random.Random, past: bool, subordinate: bool) -> Phrase:
    subject, english_subject = _noun_phrase(generator, AGENTS, TRAITS, "nominative")
    rest, english_rest = _noun_phrase(generator, THINGS, LOOKS, "accusative")
    if generator.random() < 0.4:
        preposition, english_preposition = generator.choice(PREPOSITIONS)
        place, english_place = _noun_phrase(generator, PLACES, LOOKS, "dative")
        rest += f" {preposition} {place}"
        english_rest += f" {english_preposition} {english_place}"
    verb, participle, english_verb, english_past = generator.choice(VERBS)
    if past:
        verb, rest, english_verb = "hat", f"{rest} {participle}", english_past
    english = f"{english_subject} {english_verb} {english_rest}"
    if subordinate:
        return f"{subject} {rest} {verb}", english
    if generator.random() < 0.4:
        time, english_time = generator.choice(TIMES)
        return f"{time} {verb} {subject} {rest}", f"{english} {english_time}"
    return f"{subject} {verb} {rest}", english


def _sentence(generator: random.Random) -> Phrase:
    past = generator.random() < 0.5
    german, english = _clause(generator, past, subordinate=False)
    if generator.random() < 0.4:
        conjunction, english_conjunction = generator.choice(CONJUNCTIONS)
        second, english_second = _clause(generator, past, subordinate=True)
        return f"{german}, {conjunction} {second}", f"{english} {english_conjunction} {english_second}"
    return german, english


def _finish(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."
