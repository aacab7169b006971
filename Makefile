PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable

# glibc keeps the memory that is freed, since fresh pages are slow: a quarter of a fit's time on a Dask
# worker. PYTHONPATH is for tests/sitecustomize.py. tests/conftest.py has the groups, and their order.
KEEP_MEMORY := GLIBC_TUNABLES=glibc.malloc.trim_threshold=268435456:glibc.malloc.mmap_threshold=33554432
PYTEST := $(KEEP_MEMORY) OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/tests $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder
QUICK_TESTS := $(addprefix tests/, \
	solvers/kernels solvers/learning solvers/linear solvers/neighbours solvers/shards \
	metric/test_contract.py estimators/test_estimator.py store/test_promises.py tables/test_csv.py)

# The install compiles nothing, so a process that may not cache bytecode takes four times as long to import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick lint docs demo gpu-check benchmark-tools

test: .venv/dev
	$(PYTEST)

quick: .venv/dev
	$(PYTEST) $(QUICK_TESTS) -k "not keops and not real_cards"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# Into site/. A broken link or anchor is an error.
docs: .venv/dev
	$(BIN)/zensical build --strict --clean

demo: .venv/dev
	$(BIN)/python examples/flights.py

# Installs nothing, so PYTHON must have the dependencies. TABLE=trips.parquet TARGET=minutes fits that.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(TABLE:%=--table %) $(TARGET:%=--target %)

benchmark-tools: .venv/dev
	$(INSTALL) ".[benchmarks]"

# uv installs in half of pip's time. pip picks torch, so that a build that it is set up to prefer is kept.
.venv/dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --constraint constraints.txt torch uv
	$(INSTALL) ".[dev]"
	touch $@
