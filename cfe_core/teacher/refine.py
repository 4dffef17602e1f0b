"""The CFE paper's Refine: an LLM is asked to make each translation more fluent."""

import sys
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from cfe_core.data.parts import is_blank, one_line
from cfe_core.data.splitting import composed
from cfe_core.progress import progress
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.sampling import Request, Sampler

# Section 4.3 of the paper.
PROMPT = (
    '"{translation}"\n\nIf there are minor mistakes in the above sentence, please correct them and make this '
    "sentence more fluent. If there is no mistake, keep it intact. Only output the result. No explanation."
)
TEMPERATURE = TOP_P = 0.9
SPARE_TOKENS = 32  # an answer may be twice as long as its translation, and this much more
_SLOT = "{translation}"


class Refined(NamedTuple):
    lines: list[str]
    intact: int  # the LLM gave the line back as it was
    empty: int  # it gave no whole sentence, so the line was kept


def refine(teacher: Teacher, lines: Sequence[str], *, seed: int) -> Refined:
    """A line for each line. Its random draws depend on the seed and its own text alone.

    A blank line is not shown to the LLM, and is counted neither as intact nor as empty.
    """
    return Refiner(teacher)(lines, seed=seed)


class Refiner:
    """Making one checks that the LLM can be asked, which a caller may want to know before it translates."""

    def __init__(self, teacher: Teacher) -> None:
        self.teacher, self.tokenizer = teacher, teacher.splitter.tokenizer
        self._sampler = Sampler(teacher.model, TEMPERATURE, TOP_P)
        self._before, self._after = chat_frame(self.tokenizer, teacher.name)
        added = self.tokenizer.added_tokens_decoder
        self._special = {index for index, token in added.items() if token.special}
        self._frame = self._ids(self._before), self._ids(self._after)
        # Chat models end a turn with a special token, which their generation config does not always name.
        named = teacher.model.generation_config.eos_token_id or []
        self._ends = self._special | {*([named] if isinstance(named, int) else named)}

    def __call__(self, lines: Sequence[str], *, seed: int) -> Refined:
        keys = [None if is_blank(line) else composed(line).strip() for line in lines]
        requests = {text: self._request(text, seed) for text in dict.fromkeys(filter(None, keys))}
        room = self.teacher.max_length or sys.maxsize
        texts = [text for text, request in requests.items() if len(request.prompt) + request.limit <= room]
        answers: dict[str | None, str] = {}
        with progress("refine", total=len(texts)) as bar:
            if too_long := len(requests) - len(texts):
                bar.print(f"{too_long:,} lines are too long for {self.teacher.name} to refine")
            for batch in self._sampler.answers([requests[text] for text in texts]):
                answers |= {texts[x]: self._sentence(texts[x], tokens) for x, tokens in batch.items()}
                bar.advance(len(batch), tokens=sum(map(len, batch.values())))
        said = [answers.get(key, "") for key in keys]
        return Refined(
            [line if new in ("", key) else new for line, key, new in zip(lines, keys, said, strict=True)],
            intact=sum(new == key for key, new in zip(keys, said, strict=True)),
            empty=sum(key is not None and not new for key, new in zip(keys, said, strict=True)),
        )

    def prompt(self, text: str) -> list[int]:
        """The ids that the LLM reads. Text that spells one of its special tokens stays text."""
        before, after = self._frame
        whole = self._ids(self._before + text + self._after)
        if sum(x in self._special for x in whole) == sum(x in self._special for x in before + after):
            return whole  # as its makers tokenize it: a piece may join the text to a quotation mark
        return before + self.teacher.splitter.ids([text])[0] + after

    def _request(self, text: str, seed: int) -> Request:
        prompt = self.prompt(text)
        limit = 2 * (len(prompt) - sum(map(len, self._frame))) + SPARE_TOKENS
        return Request(prompt, limit, Random(f"{seed} {text}"), partial(self._is_complete, text))

    def _is_complete(self, text: str, tokens: list[int]) -> bool:
        return tokens[-1] in self._ends or bool(self._sentence(text, tokens))

    def _sentence(self, text: str, tokens: list[int]) -> str:
        """Of the answer so far. A line that has not ended does not count: it may be half a sentence."""
        ended = tokens[-1] in self._ends
        answer = self.tokenizer.decode(tokens[: len(tokens) - ended], clean_up_tokenization_spaces=False)
        return sentence_in(answer if ended else answer.rpartition("\n")[0], text)

    def _ids(self, text: str) -> list[int]:
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return self.tokenizer(text, **options)["input_ids"]


def sentence_in(answer: str, original: str) -> str:
    """The first line of text that does not introduce another, without the prompt's quotation marks."""
    for line in (composed(one_line(line)).strip() for line in answer.split("\n")):
        if line == original:
            return line
        if _is_quoted(line) and (_is_quoted(line[1:-1]) or not _is_quoted(original)):
            line = line[1:-1].strip()
        introduces = line.endswith((":", "：")) and not original.endswith((":", "："))
        if not (is_blank(line) or introduces or line.startswith("```")):
            return line
    return ""


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] in '"“' and text[-1] in '"”'


def chat_frame(tokenizer: PreTrainedTokenizerBase, name: str) -> tuple[str, str]:
    """The chat before and after a translation, which itself never goes through the template."""
    if not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template, which Refine needs: give a chat or instruct model")
    try:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": PROMPT}],
            add_generation_prompt=True,
            tokenize=False,
            enable_thinking=False,
        )
    except TemplateError as error:
        raise ValueError(f"the chat template of {name} fails ({error}): give another LLM") from error
    if chat.count(_SLOT) != 1:
        raise ValueError(f"the chat template of {name} drops or repeats a message: give another LLM")
    before, after = chat.split(_SLOT)
    return before, after
