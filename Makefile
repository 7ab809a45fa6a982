PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
FULL := .venv-full
# Each core gets a process with one thread. One that finishes early takes tests from the others.
# Without cached bytecode, every process would compile abnkit and the tests again.
TEST_ENV := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
PYTEST := -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal
CARD := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o '^GPU')
# An old driver or GPU may not run this torch. Then the error shows, and the demo takes the CPU.
DEVICE = $$($(BIN)/python -c 'import torch; torch.ones(1, device="cuda").item()' && echo cuda || echo cpu)

.PHONY: demo check test test-full test-gpu lint bench notebooks

demo: $(VENV)/installed $(if $(CARD),$(VENV)/installed-cuda)
	$(BIN)/abnkit compare $(if $(CARD),--device $(DEVICE)) $(ARGS)

check: lint
	$(TEST_ENV) $(BIN)/python $(PYTEST) -q -m "not slow and not exhaustive" $(ARGS)

test: lint
	$(TEST_ENV) $(BIN)/python $(PYTEST) -m "not exhaustive" $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Every test, on the newest supported torch, as a CUDA build (about 6 GB), with others' models.
test-full: $(FULL)/installed
	$(TEST_ENV) $(FULL)/bin/python $(PYTEST) $(ARGS)

# In the Python that you train with, which needs only torch, ninja, numpy and pytest.
test-gpu:
	$(PYTHON) -m tests.gpu $(ARGS)

bench: $(VENV)/installed $(if $(CARD),$(VENV)/installed-cuda)
	$(BIN)/abnkit bench $(ARGS)

# The comparisons of the In-Place ABN paper, with their figures and tables.
.PHONY: paper
paper: $(VENV)/installed $(if $(CARD),$(VENV)/installed-cuda)
	$(BIN)/abnkit sweep experiments/sweeps/paper-fit.toml
	$(BIN)/abnkit report abnkit-results/paper-fit
	$(BIN)/abnkit sweep experiments/sweeps/paper-blocks.toml $(if $(CARD),--set device=$(DEVICE) --set batch=32)
	$(BIN)/abnkit report abnkit-results/paper-blocks

notebooks: $(VENV)/installed
	$(BIN)/jupyter lab notebooks

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("abnkit needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -r requirements.txt -e .
	touch $@

$(VENV)/installed-cuda: $(VENV)/installed
	$(BIN)/pip install -r requirements.txt -e '.[cuda]'
	touch $@

$(VENV)/installed-dev: $(VENV)/installed requirements-dev.txt
	$(BIN)/pip install -r requirements-dev.txt
	touch $@

$(FULL)/installed: requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(FULL)
	$(FULL)/bin/pip install torch==2.14.1 torchvision==0.29.1 timm transformers accelerate lightning \
		diffusers monai tensorboard expecttest -r requirements-dev.txt -e '.[cuda]'
	touch $@
