"""An encoder-decoder in a loop of your own, with Accelerate and gradient accumulation.

accelerate launch examples/accelerate_loop.py google-t5/t5-small examples/pairs.jsonl out
"""

import itertools
import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

import cfe_core as cfe

name, pairs, out = sys.argv[1:]
model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name).train(), AutoTokenizer.from_pretrained(name)
rows = map(json.loads, Path(pairs).read_bytes().splitlines())
data = [tokenizer(row["source"], text_target=row["target"]) for row in rows]
loader = torch.utils.data.DataLoader(data, 4, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))

cfe.hf.patch(model, label_smoothing=0.1)  # before `prepare`

accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-5), loader)
batches = iter(loader)
while step := list(itertools.islice(batches, 2)):
    # The ranks' gradients are averaged, so each loss is over their mean count of the step's labels.
    labels = accelerator.reduce(sum((batch["labels"] != -100).sum() for batch in step).float(), "mean")
    for batch in step:
        accelerator.backward(model(**batch, num_items_in_batch=labels).loss)
    optimizer.step()
    optimizer.zero_grad()
accelerator.unwrap_model(model).save_pretrained(out, is_main_process=accelerator.is_main_process)
