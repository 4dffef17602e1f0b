"""Finding the sentence in a row of labels, as other trainers' data sets hold them."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from cfe_core.data.splitting import Splitter, composed
from cfe_core.packed import IGNORE
from cfe_core.teacher.targets import Target, spelling


class Reading(NamedTuple):
    target: Target  # its ids are the labels from `first` on
    first: int
    unscored: list[int]  # places in the ids, or one past them for the end, that the teacher cannot judge


class LabelReader:
    """Labels are `padding and tags, text, end token, tag and padding`, where any part may be missing."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        # Only Marian splits targets in another way, and other tokenizers would ask for a target language.
        self.splitter = Splitter(tokenizer, target=hasattr(tokenizer, "spm_target"))
        self._end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        added = (index for index, token in tokenizer.added_tokens_decoder.items() if token.special)
        tags = getattr(tokenizer, "lang_code_to_id", {}).values()  # not always counted as special
        self._special = {*tokenizer.all_special_ids, *added, *tags}
        roles = {IGNORE, tokenizer.bos_token_id, self._end, tokenizer.pad_token_id}
        self._framing = self._special - {tokenizer.unk_token_id} | roles
        self._size = max(
            len(tokenizer), len(getattr(tokenizer, "target_encoder", ())), *(x + 1 for x in tags)
        )

    def read(self, labels: Sequence[int], text: str | None) -> Reading:
        """`text` is the target as written. Without it, the teacher reads what the labels spell."""
        if strange := [x for x in labels if x != IGNORE and not 0 <= x < self._size]:
            raise ValueError(f"the label {strange[0]} is not among the tokenizer's {self._size:,} tokens")
        words = [place for place, label in enumerate(labels) if label not in self._framing]
        if not words:
            return Reading(Target("", ()), 0, [0])
        first, stop = words[0], words[-1] + 1
        if ended := self._end in labels[stop:]:
            stop = labels.index(self._end, stop)
        if IGNORE in (ids := tuple(labels[first:stop])):
            raise ValueError(f"{IGNORE} stands inside the sentence, of which the teacher needs every token")

        if text is not None:
            (whole,) = self.splitter.ids([text])
            if tuple(whole) == ids:
                return Reading(Target(composed(text), ids), first, [] if ended else [len(ids)])
            ended &= not self._is_cut(ids, text, whole)  # the end token of a truncated row ends no sentence
        while (spelt := spelling(ids, self.splitter)).endswith("\ufffd"):  # cut within a character
            ids, ended = ids[:-1], False
        unscored = [place for place, label in enumerate(ids) if label in self._special]
        return Reading(Target(spelt, ids), first, unscored if ended else [*unscored, len(ids)])

    def _is_cut(self, ids: tuple[int, ...], text: str, whole: list[int]) -> bool:
        """A plain call differs from `whole`: it leaves accents decomposed, and takes "</s>" for a token."""
        side = {"text_target" if self.splitter.target else "text": text}
        plain = self.splitter.tokenizer(**side, add_special_tokens=False, verbose=False)["input_ids"]
        for tokens in (list(dropwhile(self._framing.__contains__, plain)), whole):
            if tuple(tokens[: len(ids)]) == ids:
                return len(tokens) > len(ids)
        raise ValueError(
            f"the labels spell {spelling(ids, self.splitter)[:40]!r}, and the text is {text[:40]!r}: give "
            "the tokenizer and the column from which the labels were made"
        )
