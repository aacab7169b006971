PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable
GPU_TESTS := gpu-test-triton gpu-test-dense_search gpu-test-devices gpu-test-card_memory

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
	$(BIN)/mkdocs build --strict

demo: .venv/dev
	$(BIN)/python examples/flights.py

# Installs nothing, so that it runs offline: PYTHON must have the dependencies, pandas and pytest. The benchmark runs
# even if a test fails, and the two limits keep the whole within 4 minutes. TABLE=trips.parquet TARGET=minutes fits that.
gpu-check: export PYTHONPATH := $(CURDIR):$(CURDIR)/solvers:$(CURDIR)/distributed:$(PYTHONPATH)
gpu-check: export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(MAKE) --jobs $(words $(GPU_TESTS)) --keep-going --output-sync $(GPU_TESTS); tests=$$?; \
	timeout --verbose 95 $(PYTHON) benchmarks/gpu.py $(TABLE:%=--table %) $(TARGET:%=--target %) && exit $$tests

# Side by side, since most of their time goes to compiling.
gpu-test-%:
	timeout --verbose --signal INT --kill-after 5 125 $(PYTHON) -m pytest -m gpu -ra --tb short -p no:cacheprovider $$(find tests -name test_$*.py)

benchmark-tools: .venv/dev
	$(INSTALL) ".[benchmarks]"

# uv installs in half of pip's time. pip picks torch, so that a build that it is set up to prefer is kept.
.venv/dev: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --constraint constraints.txt torch uv
	$(INSTALL) ".[dev]"
	touch $@
