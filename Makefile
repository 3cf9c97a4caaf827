PYTHON ?= python3
BIN := .venv/bin
BUILT := .venv/built
SLOWER_BUILDS := .venv/slower-builds
INSTALL_KERNELS := $(BIN)/pip install --quiet --no-deps --editable .
# Each worker gets one thread, as spinning threads would compete for the cores. The tests of
# parallelism set their own thread counts. Cached bytecode shortens each subprocess's start.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2
KERNEL_SOURCES := $(shell find kernels -type f)

.PHONY: run examples test test-system test-cuda check docs package bench build

# Two workers fine-tune the autoencoder and the classifier at the same time.
run: $(BUILT)
	$(BIN)/dbnpipe run --dataset digits --workers 2

examples: $(BUILT)
	for name in classify_table compress_images complete_table segment_images; do \
		$(BIN)/python docs/examples/$$name.py || exit; \
	done

test: $(SLOWER_BUILDS) .venv/dev
	$(PYTEST) --dist loadfile -m "not system"

# Schedulers, killed workers, cron and a browser, as real processes.
test-system: $(BUILT) .venv/dev
	$(PYTEST) -m system

# On a GPU if there is one, and otherwise in Triton's interpreter.
test-cuda: $(BUILT) .venv/dev .venv/cuda
	$(PYTEST) tests/cuda

check: $(BUILT) .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH=$(BIN):$$PATH cython-lint $(KERNEL_SOURCES)
	$(BIN)/mypy dbnpipe tasks
	$(BIN)/lint-imports --no-cache

docs: .venv/docs
	PYTHONPATH=docs $(BIN)/zensical build --clean --strict

package: .venv/dev
	rm -rf dist
	$(BIN)/python -m build --quiet
	.ci/package dist/*.whl

bench: $(SLOWER_BUILDS) .venv/bench .venv/cuda
	$(BIN)/python -m benchmarks $(SUITE)

build: $(BUILT)

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=26.2"

# The dependencies install while the kernels compile. Python compiles their bytecode on first use.
$(BUILT): setup.py pyproject.toml $(KERNEL_SOURCES) | $(BIN)/python
	rm -f dbnpipe/backend/*.so
	$(BIN)/pip install --quiet --no-compile --only-deps . & \
	DBNPIPE_BUILD=fastest $(INSTALL_KERNELS) && wait $$!
	touch $@

$(SLOWER_BUILDS): $(BUILT)
	DBNPIPE_BUILD=slower $(INSTALL_KERNELS)
	touch $@

.venv/cuda: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --only-deps '.[cuda]'
	touch $@

# A group of tools from pyproject.toml
.venv/dev .venv/docs .venv/bench: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group $(@F)
	touch $@
