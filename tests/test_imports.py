"""Nothing heavy is loaded before it is used."""

import os
import subprocess
import sys

import cfe_core
from tests.pretrained import write_lines


def run(code, folder):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_every_public_name_is_there():
    assert all(getattr(cfe_core, name).__name__.endswith(name) for name in cfe_core.__all__)
    assert {*cfe_core.__all__, "hf"} <= set(dir(cfe_core))


def test_bleu_needs_no_torch(tmp_path):
    write_lines(tmp_path / "en", ["A dog runs through the snow."])
    code = "import sys; sys.modules['torch'] = None; from cfe_core.cli import main"
    assert "100.00" in run(f"{code}; main('evaluate en --reference en'.split())", tmp_path)


def test_an_op_may_be_used_first_inside_a_compiled_graph(tmp_path):
    code = """
import cfe_core as cfe, torch
loss = torch.compile(lambda x, y: cfe.cross_entropy(x, y), fullgraph=True, backend="eager")
print(round(loss(torch.zeros(3, 4), torch.arange(3)).exp().item(), 3))
"""
    assert run(code, tmp_path) == "4.0\n"
