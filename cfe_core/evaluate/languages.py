"""Which language a name means, and which of SacreBLEU's tokenizers splits it into words."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

# As NLLB's tags and a prompt's words spell the languages that a metric treats in a way of their own.
_OTHER_NAMES = {
    "zh": ("zho", "cmn", "yue", "chinese"),
    "ja": ("jpn", "japanese"),
    "ko": ("kor", "korean"),
    "en": ("eng", "english"),
    "cs": ("ces", "cz", "czech"),
    "de": ("deu", "german"),
    "es": ("spa", "spanish"),
    "fr": ("fra", "french"),
    "ru": ("rus", "russian"),
}
_SACREBLEUS_CHOICE = {"zh": "zh", "ja": "ja-mecab", "ko": "ko-mecab"}

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# Thai and Lao, Tibetan, Burmese, Khmer and kana: no spaces between words, and the zh tokenizer adds none.
_OTHER = "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30fa\uff66-\uff9f"
_UNITS = re.compile(f"(?P<han>[{_HAN}])|(?P<other>[{_OTHER}])|(?P<word>[^\\s{_HAN}{_OTHER}]+)")


def language_code(name: str) -> str:
    """`zh` for `zh-CN`, `zh_CN`, `zho_Hans` and `Chinese`."""
    first = re.split(r"[-_ ]", name.strip().lower())[0]
    return next((code for code, names in _OTHER_NAMES.items() if first in names), first)


def bleu_tokenizer(reference: Iterable[str], target_lang: str | None = None) -> str:
    """SacreBLEU's own choice where the language has one; otherwise by the script of most lines."""
    if target_lang is not None and (code := language_code(target_lang)) in _SACREBLEUS_CHOICE:
        return _SACREBLEUS_CHOICE[code]
    lines = Counter(_tokenizer_of(line) for line in reference if line.strip())
    unspaced = lines["zh"] + lines["char"]
    if unspaced > lines["13a"]:
        # A Japanese headline may have no kana, so a fair share of lines with them decides.
        return "char" if lines["char"] > unspaced / 10 else "zh"
    if unspaced > lines.total() / 10:
        logging.getLogger(__name__).warning(
            f"{unspaced:,} of the {lines.total():,} reference lines have no spaces between their words, "
            "and BLEU's 13a tokenizer will not split them: see --tokenize"
        )
    return "13a"


def _tokenizer_of(line: str) -> str:
    if line.isascii():
        return "13a"
    units = Counter(match.lastgroup for match in _UNITS.finditer(line))
    if units["han"] + units["other"] <= units["word"]:
        return "13a"
    return "char" if units["other"] > units["han"] / 10 else "zh"
