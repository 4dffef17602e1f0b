"""A causal model in TRL's SFTTrainer, on packed rows.

python examples/sft_trainer.py HuggingFaceTB/SmolLM2-135M examples/pairs.jsonl out
"""

import sys

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import cfe_core as cfe

name, pairs, out = sys.argv[1:]
data = Dataset.from_json(pairs).map(
    lambda pair: {"prompt": f"Translate German to English: {pair['source']}\n", "completion": pair["target"]}
)
gpu = torch.cuda.is_available()
arguments = SFTConfig(out, packing=True, max_length=256, logging_steps=1, use_cpu=not gpu, bf16=gpu)
trainer = SFTTrainer(name, arguments, train_dataset=data)

cfe.hf.patch(trainer.model)

trainer.train()
trainer.save_model()
