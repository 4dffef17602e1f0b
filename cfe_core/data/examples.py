"""A store's pairs as a causal model's examples: a prompt, then the target and the end token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cfe_core.data.prompts import Prompt, Prompts, Task, Template, neighbours
from cfe_core.data.sentences import Sentences
from cfe_core.data.store import Store
from cfe_core.data.vocabulary import Side

Direction = Literal["forward", "backward", "both"]


@dataclass(frozen=True, eq=False)
class Bare:
    """Stored sentences without the tokens that frame them for an encoder-decoder."""

    sentences: Sentences
    side: Side

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self.sentences.offsets[index : index + 2]
        return self.sentences.tokens[start + len(self.side.prefix) : stop - len(self.side.suffix)]

    def tokens_in(self, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Of each run of sentences `first:stop`."""
        return (
            self.sentences.offsets[stop] - self.sentences.offsets[first] - self.side.framing * (stop - first)
        )


@dataclass(frozen=True, eq=False)
class Examples:
    """One direction. Example `i` translates the sentences `bounds[i] : bounds[i + 1]`."""

    task: Task
    prompt: Prompt
    source: Bare
    target: Bare
    end_id: int
    bounds: np.ndarray
    around: tuple[np.ndarray, np.ndarray]  # wider bounds: what they add is the context

    @cached_property
    def labels(self) -> np.ndarray:
        """How many of each example's tokens, the last ones, carry a loss."""
        return self._joined(self.target, self.bounds[:-1], self.bounds[1:]) + 1

    @cached_property
    def lengths(self) -> np.ndarray:
        first, stop = self.bounds[:-1], self.bounds[1:]
        source = self._joined(self.source, first, stop)
        # What the neighbours add to the source, less the gap between the two.
        context = np.maximum(self._joined(self.source, *self.around) - source - len(self.prompt.gap), 0)
        return self.prompt.lengths(source, context) + self.labels

    def ids(self, index: int) -> np.ndarray:
        own = range(self.bounds[index], self.bounds[index + 1])
        context = [
            self.source[x] for x in range(self.around[0][index], self.around[1][index]) if x not in own
        ]
        prompt = self.prompt.ids([self.source[x] for x in own], context)
        return np.concatenate([prompt, self.prompt.join([self.target[x] for x in own]), [self.end_id]])

    def _joined(self, side: Bare, first: np.ndarray, stop: np.ndarray) -> np.ndarray:
        return self.prompt.joined_lengths(side.tokens_in(first, stop), stop - first)


def examples_of(
    store: Store, prompts: Prompts, direction: Direction, template: Template
) -> Sequence[Examples]:
    """One for each direction."""
    vocabulary, bounds = store.vocabulary, np.arange(len(store) + 1)
    around = bounds[:-1], bounds[1:]
    if template != "sentence":
        if (documents := store.documents) is None:
            raise ValueError(
                f"the {template} template needs documents, and {store.path} has none: "
                "prepare it with --documents"
            )
        if template == "document":
            bounds, around = documents, (documents[:-1], documents[1:])
        else:
            first, stop = (edge.repeat(np.diff(documents)) for edge in (documents[:-1], documents[1:]))
            around = neighbours(bounds[:-1], first, stop, prompts.context_sentences)
    sides = Bare(store.source, vocabulary.source), Bare(store.target, vocabulary.target)
    names = vocabulary.languages[0] or "source", vocabulary.languages[1] or "target"
    examples = []
    for source in {"forward": [0], "backward": [1], "both": [0, 1]}[direction]:
        task = Task(names[source], names[1 - source], template)
        prompt = prompts.tokenized(task, vocabulary)
        examples.append(
            Examples(task, prompt, sides[source], sides[1 - source], vocabulary.eos_id, bounds, around)
        )
    return examples
