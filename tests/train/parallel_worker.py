"""Trains each job of a JSON file in turn, on all the ranks that `torchrun` started. They start only once."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from cfe_core.train import Recipe, train
from cfe_core.train.parallel import storage

if __name__ == "__main__":
    dist.init_process_group("gloo")
    storage._FILE_BYTES = 20_000  # so that several ranks write
    for recipe, settings, arguments in json.loads(Path(sys.argv[1]).read_text()):
        train(Recipe.load(recipe, **settings), **arguments)
    dist.destroy_process_group()
