PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: test lint demo gpu-check benchmark-tools

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venv/dev
	$(BIN)/python examples/flights.py

# Installs nothing, so that it runs offline: PYTHON must have the dependencies, pandas and pytest.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/solvers:$(CURDIR)/distributed
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(PYTHON) -m pytest -m gpu tests/test_devices.py
	$(PYTHON) benchmarks/gpu.py

benchmark-tools: .venv/dev
	$(INSTALL) ".[benchmarks]"

.venv/dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) ".[dev]"
	touch $@
