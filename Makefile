PYTHON ?= python3
# The versions of torch and DeepSpeed to install. For others, name a file of your own.
VERSIONS ?= requirements/newest.txt
VENV ?= .venv
# Test files that run at once. Each starts up to eight ranks of its own.
JOBS ?= 2
BIN := $(VENV)/bin

export OMP_NUM_THREADS ?= 1
# The tests start many processes, and without cached bytecode each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

# Four emulated GPUs, unless the machine has a real one. See tests/emulator/README.md.
EMULATOR := tests/emulator/run --gpus 4
GPUS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count())")

# One or two files for each package. They take under two minutes on two cores.
QUICK := tests/test_architecture.py tests/test_dependencies.py tests/schedule tests/comm/test_group.py \
	tests/comm/test_slow_ranks.py tests/checkpoint/test_storage.py \
	tests/zero/test_gradients.py tests/zero/test_refusals.py tests/training/test_own_loop.py \
	tests/memory/test_out_of_memory.py tests/frameworks/lightning/test_strategy.py \
	tests/frameworks/lightning/resume/test_format_1_run.py tests/cli/test_schedule_command.py
# The same for the tests marked `gpu`.
QUICK_CUDA := tests/emulator tests/zero/test_cuda_training.py tests/zero/test_process_groups.py \
	tests/comm/test_launch_order.py tests/comm/test_restarts.py \
	tests/comm/test_lost_gpu_ranks.py::test_every_name_for_nccl_is_watched

.PHONY: install store-servers demo test test-all test-quick test-cuda test-oldest lint benchmark gpu gpu-rehearsal

install: $(VENV)/installed

# DeepSpeed's build looks for torch, so torch goes first.
$(VENV)/installed: pyproject.toml $(VERSIONS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c $(VERSIONS) torch
	DS_BUILD_OPS=0 $(BIN)/pip install -r $(VERSIONS) -e ".[dev]"
	touch $@

# The servers for S3 and Azure that the tests of object stores start. Without them, those tests skip.
store-servers: build/seaweedfs/bin/weed build/azurite/node_modules/.bin/azurite-blob

build/azurite/node_modules/.bin/azurite-blob:
	npm install --prefix build/azurite --no-audit --no-fund --ignore-scripts azurite@3.37.0

build/seaweedfs/bin/weed:
	micromamba create -y -p $(CURDIR)/build/seaweedfs -c conda-forge seaweedfs

demo: install
	$(BIN)/python examples/stylegan/train.py --data digits --outdir runs/demo --stage 2 \
		--devices $(if $(filter 1,$(GPUS)),1,2)

test: install
	$(BIN)/python -m pytest -m "not gpu and not slow" -n $(JOBS) --dist loadfile

test-all: test
	$(BIN)/python -m pytest -m "not gpu and slow" -n $(JOBS) --dist loadfile

test-quick: install
	$(BIN)/python -m pytest -m "not gpu" -n $(JOBS) --dist loadfile $(QUICK)

test-cuda: install
	$(if $(filter 0,$(GPUS)),$(EMULATOR)) $(BIN)/python -m pytest -m gpu -rfEs -n $(JOBS) --dist loadfile $(TESTS)

# The quick tests of both kinds, on the oldest torch and DeepSpeed, in an environment of their own.
test-oldest:
	$(MAKE) test-quick test-cuda VENV=build/oldest VERSIONS=requirements/oldest.txt TESTS="$(QUICK_CUDA)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python benchmarks/compare.py

# Some parts alone: `make gpu PARTS="check stylegan-256"`.
gpu: install
	$(BIN)/python benchmarks/gpu.py $(PARTS)

gpu-rehearsal: install
	tests/emulator/run --gpus 2 $(BIN)/python benchmarks/gpu.py --rehearse --out runs/gpu-rehearsal $(PARTS)
