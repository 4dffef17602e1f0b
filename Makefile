PYTHON ?= python3
OUT ?= results
BIN := .venv/bin
READY := .venv/.ready

# On PATH and not in CUDACXX, so that the install goes on if it cannot work with this machine's g++.
WITH_NVCC := PATH="$(CURDIR)/.cuda/bin:$$PATH"
NATIVE := CFE_CUDA_MODULE="$$(ls "$(CURDIR)"/build/native/_native*.so 2>/dev/null)"
# Not empty if a card is older than sm_75, which CUDA 13 and torch's default build have dropped.
OLD_CARD = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^([56]\.|7\.[0-2])')
OLD_CARD_INDEX ?= https://download.pytorch.org/whl/cu126

.PHONY: demo install cuda-12 test lint bench bench-full bench-peers roofline gpu-kernels gpu-check gpu-sanitize gpu-tune gpu-peers

demo: $(READY)
	$(BIN)/cfe demo

install: $(READY)

# A compiler for the 1080 Ti, in .cuda. Later installs use it, and so do the tests.
cuda-12: .cuda/bin/nvcc

.cuda/bin/nvcc:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.cuda" --channel conda-forge \
		cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cuobjdump cuda-nvdisasm
	rm -f $(READY)

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# A few minutes. The suite prints its own table, so pytest-benchmark's is left out.
bench: $(READY)
	$(BIN)/pytest bench --benchmark-quiet --results="$(OUT)/bench.json" $(ARGS)

bench-full: $(READY)
	$(BIN)/pytest bench --benchmark-quiet --results="$(OUT)/bench.json" --full $(ARGS)

# Each peer that installs; seqpacker builds from its Rust source. One that does not is listed as skipped.
bench-peers: $(READY)
	for peer in seqpacker $$(command -v nvidia-smi >/dev/null && echo liger-kernel cut-cross-entropy quack-kernels); do \
		$(BIN)/pip install --quiet --constraint constraints.txt $$peer || echo "$$peer did not install, and will be skipped"; \
	done

roofline: $(READY)
	$(BIN)/python -m bench.roofline $(ARGS)

# The CUDA kernels in build/native, without an install. It needs cmake, nvcc and PYTHON's nanobind.
gpu-kernels:
	rm -f build/native/_native*.so
	$(WITH_NVCC) cmake --fresh -S . -B build/native -DCMAKE_BUILD_TYPE=Release --log-level=WARNING \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build build/native --parallel

# Installs nothing: it runs the checkout on the torch, transformers and pytest that PYTHON has.
gpu-check:
	-$(MAKE) --no-print-directory gpu-kernels
	$(NATIVE) $(PYTHON) bench/gpu_check.py --out "$(OUT)" $(ARGS)

# Likewise: the CUDA kernels under compute-sanitizer, for which each tensor must be its own allocation.
gpu-sanitize: gpu-kernels
	for tool in memcheck racecheck synccheck; do \
		$(NATIVE) CFE_BACKEND=cuda CFE_TEST_DEVICE=cuda PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $$tool --kernel-name kns=cfe --error-exitcode 1 \
		$(PYTHON) -m pytest -q tests/kernels/test_cuda_paths.py tests/kernels/test_efficient.py tests/ops/test_norm.py \
		-k "not cannot_work and not more_segments" || exit 1; \
	done

# Likewise. Prints this card's row for the table of tiles.
gpu-tune:
	PYTHONPATH=kernels $(PYTHON) -m bench.gpu_tune --out "$(OUT)" $(ARGS)

# Fetches the GPU peers beforehand, for a machine that has no network.
gpu-peers:
	$(PYTHON) -m pip install --quiet --no-deps --no-compile --upgrade --target .peers \
		liger-kernel cut-cross-entropy trl quack-kernels

# The index for old cards needs a recent pip.
$(READY): pyproject.toml constraints.txt CMakeLists.txt $(wildcard kernels/csrc/* bindings/*)
	$(PYTHON) -m venv $(if $(OLD_CARD),--upgrade-deps) .venv
	$(if $(OLD_CARD),$(BIN)/pip install --quiet --constraint constraints.txt --index-url $(OLD_CARD_INDEX) torch)
	$(if $(OLD_CARD),test -n "$$CUDACXX" || ! command -v micromamba >/dev/null || $(MAKE) cuda-12)
	$(WITH_NVCC) $(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
