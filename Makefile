PYTHON ?= python3
# The requirement for torch, if you want a particular build: `make test TORCH=torch==2.13.0`.
TORCH ?= torch
VENV ?= .venv
# Test files that run at once. Each starts up to eight ranks of its own.
JOBS ?= 2
BIN := $(VENV)/bin

export OMP_NUM_THREADS ?= 1

.PHONY: install demo test lint benchmark gpu

install: $(VENV)/installed

# DeepSpeed's build looks for torch, so torch goes first.
$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install "$(TORCH)"
	DS_BUILD_OPS=0 $(BIN)/pip install -e ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/stylegan/train.py --data digits --outdir runs/demo --devices 2 --stage 2

test: install
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python benchmarks/compare.py

gpu: install
	PYTHON=$(BIN)/python benchmarks/gpu.sh
