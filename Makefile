# The Python of .python-version has every library. On the newest one, the tests that need ONNX Runtime are skipped.
PYTHON ?= $(shell .ci/find-python $$(cat .python-version) 2>/dev/null || echo python3)
VENV ?= .venv
PINS ?= -c constraints.txt
# Extra arguments for pytest, as in `make bench ARGS="-k gpt2"`.
ARGS ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
PARALLEL := -n auto --maxprocesses 8 --dist worksteal --benchmark-disable
NEWEST_PYTHON := 3.15
NEWEST_VENV ?= .venv-$(NEWEST_PYTHON)
GPU_PYTHON := 3.12
GPU_VENV ?= .venv-$(GPU_PYTHON)
GPU_PACKAGES := torch==2.11.0 "transformers==5.17.*" llvmlite rich einops hypothesis peft tensordict \
	pytest pytest-benchmark pytest-xdist
CASES := -m pytest $(PARALLEL) -m "not slow" tests/cases tests/recorder
DEMO_MODEL := sentence-transformers/all-MiniLM-L6-v2

.PHONY: demo test test-slow test-all test-newest-python test-gpu-versions lint bench wheel-check

demo: $(VENV)/.has-transformers
	$(BIN)/tracer show $(DEMO_MODEL)
	$(BIN)/tracer bench $(DEMO_MODEL)

test: $(VENV)/.has-dev
	$(PYTEST) $(PARALLEL) -m "not slow and not install" $(ARGS)

# What `test` leaves out: the rest of the zoo, the notebooks and the long runs.
test-slow: $(VENV)/.has-dev
	$(PYTEST) $(PARALLEL) -m slow $(ARGS)

test-all: test test-slow

# The recorder rewrites bytecode, which changes with each Python, so its tests run on the newest one too.
test-newest-python: $(NEWEST_VENV)/.has-cases
	$(NEWEST_VENV)/bin/python $(CASES) $(ARGS)

# The same tests on the CPU, with the GPU test machine's versions. pip would refuse the project there, so it runs in place.
test-gpu-versions: $(GPU_VENV)/.has-packages
	PYTHONPATH="$(CURDIR)" $(GPU_VENV)/bin/python $(CASES) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# OpenVINO is installed without its dependencies, to leave out its telemetry package.
bench: $(VENV)/.has-bench
	$(BIN)/python -m pip install --quiet --no-deps "openvino>=2026.5.1"
	$(PYTEST) tests/benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

wheel-check: $(VENV)/.has-dev
	$(PYTEST) tests/production/test_install.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(NEWEST_VENV)/bin/python:
	python=$$(.ci/find-python $(NEWEST_PYTHON)) && "$$python" -m venv $(NEWEST_VENV)

$(GPU_VENV)/bin/python:
	python=$$(.ci/find-python $(GPU_PYTHON)) && "$$python" -m venv $(GPU_VENV)

$(NEWEST_VENV)/.has-cases: pyproject.toml constraints.txt | $(NEWEST_VENV)/bin/python
	$(NEWEST_VENV)/bin/python -m pip install --quiet $(PINS) --editable ".[cases]"
	touch $@

$(GPU_VENV)/.has-packages: Makefile | $(GPU_VENV)/bin/python
	$(GPU_VENV)/bin/python -m pip install --quiet $(GPU_PACKAGES)
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	touch $@
