"""CFE in transformers' Seq2SeqTrainer.

python examples/seq2seq_trainer.py google-t5/t5-small HuggingFaceTB/SmolLM2-135M examples/pairs.jsonl out
"""

import sys

import torch
from datasets import Dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments

import cfe_core as cfe

name, teacher, pairs, out = sys.argv[1:]
model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
data = Dataset.from_json(pairs).map(lambda pair: tokenizer(pair["source"], text_target=pair["target"]))
train, valid = data.train_test_split(0.2, seed=0).values()

train = cfe.teacher.add_scores(train, teacher, tokenizer, text_column="target")  # 1
collator = cfe.hf.CFECollator(tokenizer, model)  # 2
cfe.hf.patch(model, label_smoothing=0.1)  # 3

arguments = Seq2SeqTrainingArguments(
    out, logging_steps=1, predict_with_generate=True, use_cpu=not torch.cuda.is_available()
)
trainer = Seq2SeqTrainer(model, arguments, collator, train, valid, processing_class=tokenizer)
trainer.train()  # logs mle, hinge, fluency_nll and open_share beside the loss
print(trainer.evaluate())
trainer.save_model()
