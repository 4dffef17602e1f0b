"""Fluency as the CFE paper measures it: each sentence's mean NLL under an LLM, and its perplexity."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cfe_core.data.pretrained import load_config
from cfe_core.devices import dtype_name
from cfe_core.evaluate.tally import Lines, Tally, mean_tally
from cfe_core.teacher.language_model import Teacher, check_causal


class Fluency:
    """Both are means over sentences, so the perplexity is not the exponential of the NLL."""

    def __init__(self, llm: str | Path | Teacher, dtype: torch.dtype | None, device_map: str | None) -> None:
        if not isinstance(llm, Teacher):
            check_causal(load_config(llm), llm)  # now; the weights wait until COMET has left the GPU
        self._llm, self._dtype, self._device_map = llm, dtype, device_map

    def __call__(self, translations: Sequence[Lines]) -> dict[str, Tally]:
        llm = self._llm
        if not isinstance(llm, Teacher):
            llm = Teacher.load(llm, dtype=self._dtype, device_map=self._device_map)
        nll = llm.mean_nll([line for lines in translations for line in lines])
        nll, signature = nll.reshape(len(translations), -1), f"{llm.name}|{dtype_name(llm.model.dtype)}"
        return {"nll": mean_tally(nll, signature), "perplexity": mean_tally(np.exp(nll), signature)}
