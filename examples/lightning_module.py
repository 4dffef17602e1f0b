"""CFE in Lightning.

python examples/lightning_module.py google-t5/t5-small HuggingFaceTB/SmolLM2-135M examples/pairs.jsonl out
"""

import json
import sys
from pathlib import Path

import lightning
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import cfe_core as cfe


class Translator(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model.train()  # Lightning keeps the mode, and from_pretrained gives eval mode

    def training_step(self, batch):
        # Lightning averages the ranks' losses, so each is over their mean count of labels.
        labels = self.trainer.strategy.reduce((batch["labels"] != -100).sum().float(), reduce_op="mean")
        output = self.model(**batch, num_items_in_batch=labels)
        self.log_dict(dict(output), prog_bar=True)  # the loss and its parts
        return output.loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-5)


name, teacher, pairs, out = sys.argv[1:]
model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
rows = map(json.loads, Path(pairs).read_bytes().splitlines())
data = [dict(tokenizer(row["source"], text_target=row["target"])) for row in rows]

data = cfe.teacher.add_scores(data, teacher, tokenizer)  # 1
collator = cfe.hf.CFECollator(tokenizer, model)  # 2
cfe.hf.patch(model, label_smoothing=0.1)  # 3

trainer = lightning.Trainer(
    max_epochs=3, default_root_dir=out, log_every_n_steps=1, enable_checkpointing=False
)
trainer.fit(Translator(model), torch.utils.data.DataLoader(data, 8, shuffle=True, collate_fn=collator))
if trainer.is_global_zero:
    model.save_pretrained(out)
