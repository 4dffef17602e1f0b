"""Translation by a causal model, asked with the prompts that were saved beside it."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self, get_args

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from cfe_core.data.corpus import document_offsets
from cfe_core.data.parts import Divider, Part
from cfe_core.data.pretrained import load_placed, model_folder
from cfe_core.data.prompts import Prompt, Prompts, Task, Template, neighbours
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.evaluate.search import Search, divider_for, positions_of, search_options


@dataclass(frozen=True, eq=False)
class Prompted:
    model: PreTrainedModel
    vocabulary: Vocabulary
    prompts: Prompts

    @classmethod
    def load(
        cls, name_or_path: str | Path, *, dtype: torch.dtype = torch.float32, device_map: str | None = None
    ) -> Self:
        """By default on the best device. A run's folder stands for its best model."""
        folder = model_folder(name_or_path)
        prompts, vocabulary = Prompts.load(folder), Vocabulary.load(folder)
        model = load_placed(AutoModelForCausalLM, "a causal language model", folder, dtype, device_map)
        vocabulary.check_fits(model)
        return cls(model, vocabulary, prompts)

    def translate(
        self,
        lines: Sequence[str],
        *,
        source_lang: str | None = None,
        target_lang: str | None = None,
        template: str | None = None,
        documents: Sequence[str] | None = None,
        beam: int | None = None,
        length_penalty: float | None = None,
    ) -> list[str]:
        """A line for each line. `documents` names the document of each.

        Under the document template, a document's translation is on its first line, and the others are empty.
        """
        task = self.task(source_lang, target_lang, template, in_documents=documents is not None)
        return self.search(task, beam=beam, length_penalty=length_penalty).translate(lines, documents)

    def search(
        self, task: Task, *, beam: int | None = None, length_penalty: float | None = None, least_beam: int = 1
    ) -> Search:
        options = search_options(self.model, beam, length_penalty, least_beam)
        prompt = self.prompts.tokenized(task, self.vocabulary)
        room = min(self.prompts.row_length, positions_of(self.model)) - prompt.lengths(0)
        longest_output = self.model.generation_config.max_new_tokens or positions_of(self.model)
        # The other half of the room is for the translation.
        divider = divider_for(self.vocabulary, max(room // 2, 1), longest_output)
        reader = _Reader(prompt, task.template, self.prompts.context_sentences, room, divider)
        return Search(self.model, self.vocabulary, options, longest_output, divider, reader.parts)

    def task(
        self,
        source_lang: str | None = None,
        target_lang: str | None = None,
        template: str | None = None,
        *,
        in_documents: bool = False,
    ) -> Task:
        """The first of the model's tasks that agrees with what is given."""
        if not (known := self.prompts.tasks):
            raise ValueError(
                f"{self.model.name_or_path} was trained on plain text alone: train it on pairs too"
            )
        tasks = [
            x for x in known if source_lang in (None, x.source_lang) and target_lang in (None, x.target_lang)
        ]
        if not tasks:
            directions = ", ".join(dict.fromkeys(f"{x.source_lang} to {x.target_lang}" for x in known))
            raise ValueError(
                f"the model translates {directions}; got {source_lang or 'any'} to {target_lang or 'any'}: "
                "change --source-lang or --target-lang"
            )
        tasks = [x for x in tasks if x[:2] == tasks[0][:2]]
        if template is None:
            task = next((x for x in tasks if (x.template != "sentence") == in_documents), tasks[0])
        elif template in get_args(Template):
            task = tasks[0]._replace(template=template)  # type: ignore[arg-type]
        else:
            raise ValueError(f"the template must be one of {', '.join(get_args(Template))}; got {template!r}")
        if in_documents and task.template == "sentence":
            raise ValueError(
                "the sentence template reads no context: leave out --documents, or give --template context"
            )
        if not in_documents and task.template == "context":
            print("without --documents, the context template gets no context", file=sys.stderr)
        return task

    def inputs(
        self, lines: Sequence[str], task: Task, documents: Sequence[str] | None = None
    ) -> list[list[list[int]]]:
        """What the model reads for each line: a prompt, none if it is blank, or several if it is long."""
        parts = self.search(task).read(lines, documents)
        return [[part.frame(part.tokens) for part in line] for line in parts]


@dataclass(frozen=True, eq=False)
class _Reader:
    prompt: Prompt
    template: Template
    context_sentences: int
    room: int  # in a row, beside the prompt's own words
    divider: Divider

    def parts(self, lines: Sequence[str], documents: Sequence[str] | None) -> list[list[Part]]:
        if documents is not None and len(documents) != len(lines):
            raise ValueError(
                f"--documents must name each line's document: "
                f"it has {len(documents)} lines, and the input {len(lines)}"
            )
        parts = [self.divider.parts(line, self._frame(())) for line in lines]
        crowded = 0
        for first, stop in pairwise(() if documents is None else document_offsets(documents)):
            if self.template == "document":
                runs = self._runs([part for line in parts[first:stop] for part in line])
                parts[first:stop] = [runs, *([] for _ in range(first + 1, stop))]
            elif self.template == "context":
                # As in training, a blank line is nobody's neighbour.
                crowded += self._add_context([line for line in parts[first:stop] if line])
        if crowded:
            print(
                f"{crowded} of {len(lines)} lines leave no room in a row for their context, and get none",
                file=sys.stderr,
            )
        return parts

    def _add_context(self, document: list[list[Part]]) -> int:
        """In place. Returns the number of lines that have no room for it."""
        crowded = 0
        for index, line in enumerate(document):
            start, end = neighbours(index, 0, len(document), self.context_sentences)
            around = document[start:index] + document[index + 1 : end]
            if not (context := [part.tokens for neighbour in around for part in neighbour]):
                continue
            # Training saw no example longer than a row, and a translation is about as long as its source.
            if len(self.prompt.join(context)) + 2 * max(len(part.tokens) for part in line) > self.room:
                crowded += 1
            else:
                line[:] = [part._replace(frame=self._frame(context)) for part in line]
        return crowded

    def _runs(self, sentences: list[Part]) -> list[Part]:
        """A document's sentences, halved until each run fits."""
        if len(sentences) < 2:
            return sentences
        if len(tokens := self.prompt.join([part.tokens for part in sentences])) <= self.divider.most:
            return [Part(" ".join(part.text for part in sentences), list(map(int, tokens)), self._frame(()))]
        middle = len(sentences) // 2
        return self._runs(sentences[:middle]) + self._runs(sentences[middle:])

    def _frame(self, context: Sequence[list[int]]) -> Callable[[list[int]], list[int]]:
        return lambda tokens: self.prompt.ids([tokens], context).tolist()
