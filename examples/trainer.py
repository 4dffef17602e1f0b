"""A causal model in transformers' Trainer, with a loss on the translations only.

python examples/trainer.py HuggingFaceTB/SmolLM2-135M examples/pairs.jsonl out
"""

import sys

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

import cfe_core as cfe

name, pairs, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(name)


def encode(pair):
    prompt = tokenizer.encode(f"Translate German to English: {pair['source']}\n")
    answer = [*tokenizer.encode(pair["target"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


cfe.hf.patch(model)

arguments = TrainingArguments(out, logging_steps=1, use_cpu=not torch.cuda.is_available())
data = Dataset.from_json(pairs).map(encode)
trainer = Trainer(model, arguments, DataCollatorWithFlattening(), data, processing_class=tokenizer)
trainer.train()
trainer.save_model()
