PYTHON ?= python3
OUT ?= results
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo install test lint bench gpu-check gpu-tune gpu-peers

demo: $(READY)
	$(BIN)/cfe demo

install: $(READY)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(READY)
	mkdir -p "$(OUT)"
	$(BIN)/pytest bench --benchmark-quiet --benchmark-json="$(OUT)/bench.json" $(ARGS)

# Installs nothing: it runs the checkout on the torch, transformers and pytest that PYTHON has.
gpu-check:
	$(PYTHON) bench/gpu_check.py --out "$(OUT)" $(ARGS)

# Likewise. Prints this card's row for the table of tiles.
gpu-tune:
	PYTHONPATH=kernels $(PYTHON) -m bench.gpu_tune --out "$(OUT)" $(ARGS)

# Fetches the GPU peers beforehand, for a machine that has no network.
gpu-peers:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --upgrade --target .peers \
		liger-kernel cut-cross-entropy trl quack-kernels

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
