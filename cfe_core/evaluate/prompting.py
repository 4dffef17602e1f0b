"""Translation by a causal model, asked with the prompts that were saved beside it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self, get_args

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from cfe_core.data.corpus import document_offsets
from cfe_core.data.pretrained import load_model, model_folder
from cfe_core.data.prompts import Prompt, Prompts, Task, Template, neighbours
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.devices import default_device
from cfe_core.evaluate.decoding import generate_rows, parts_of, search_options, translate_parts


@dataclass(frozen=True, eq=False)
class Prompted:
    model: PreTrainedModel
    vocabulary: Vocabulary
    prompts: Prompts

    @classmethod
    def load(cls, name_or_path: str | Path, *, dtype: torch.dtype = torch.float32) -> Self:
        """On the best device. A run's folder stands for its best model."""
        folder = model_folder(name_or_path)
        prompts, vocabulary = Prompts.load(folder), Vocabulary.load(folder)
        model = load_model(AutoModelForCausalLM, "a causal language model", folder, dtype=dtype)
        vocabulary.check_fits(model)
        return cls(model.to(default_device()), vocabulary, prompts)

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
        options = search_options(self.model, beam, length_penalty)
        task = self.task(source_lang, target_lang, template, in_documents=documents is not None)
        positions = self.model.config.max_position_embeddings
        most = self.model.generation_config.max_new_tokens or positions

        def generate(inputs: list[list[int]]) -> list[tuple[list[int], bool]]:
            width = max(map(len, inputs))
            limit = {"max_new_tokens": max(min(most, positions - width), 1)}
            rows = generate_rows(self.model, inputs, self.vocabulary.pad_id, options | limit)
            return [(row[width:], self.vocabulary.eos_id not in row[width:]) for row in rows]

        limits = (
            f"half a row of {self.prompts.row_length} tokens",
            f"the limit of {most} new tokens or {positions} positions",
        )
        outputs = translate_parts(
            self.inputs(lines, task, documents), generate, self.vocabulary, options["num_beams"], limits
        )
        return [line.strip() for line in outputs]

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
        if documents is not None and len(documents) != len(lines):
            raise ValueError(
                f"--documents must name each line's document: "
                f"it has {len(documents)} lines, and the input {len(lines)}"
            )
        prompt, splitter = self.prompts.tokenized(task, self.vocabulary), self.vocabulary.source.splitter
        room = min(self.prompts.row_length, self.model.config.max_position_embeddings) - prompt.lengths(0)
        limit = room // 2  # the rest is for the translation
        inputs: list[list[list[int]]] = [[] for _ in lines]
        crowded = 0
        for first, stop in pairwise(
            range(len(lines) + 1) if documents is None else document_offsets(documents)
        ):
            # As in training, a blank line is nobody's neighbour.
            numbers = [number for number in range(first, stop) if lines[number].strip()]
            parts = [
                parts_of(lines[number], lambda text: splitter.ids([text])[0], limit) for number in numbers
            ]
            if task.template == "document":
                inputs[first] = [
                    prompt.ids(run).tolist()
                    for run in _runs([x for line in parts for x in line], prompt, limit)
                ]
                continue
            for index, number in enumerate(numbers):
                start, end = neighbours(index, 0, len(numbers), self.prompts.context_sentences)
                around = parts[start:index] + parts[index + 1 : end] if task.template == "context" else []
                context = [ids for line in around for ids in line]
                # Training saw no example longer than a row, and a translation is about as long as its source.
                if context and len(prompt.join(context)) + 2 * max(map(len, parts[index])) > room:
                    context, crowded = [], crowded + 1
                inputs[number] = [prompt.ids([ids], context).tolist() for ids in parts[index]]
        if crowded:
            print(
                f"{crowded} of {len(lines)} lines leave no room in a row for their context, and get none",
                file=sys.stderr,
            )
        return inputs


def _runs(sentences: list[list[int]], prompt: Prompt, limit: int) -> list[list[list[int]]]:
    """The sentences, halved until each run fits."""
    if len(sentences) < 2 or len(prompt.join(sentences)) <= limit:
        return [sentences] if sentences else []
    middle = len(sentences) // 2
    return _runs(sentences[:middle], prompt, limit) + _runs(sentences[middle:], prompt, limit)
