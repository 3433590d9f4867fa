PYTHON ?= python3
VENV ?= .venv
PINS ?= -c constraints.txt
# Extra arguments for pytest, as in `make bench ARGS="-k gpt2"`.
ARGS ?=

BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
PARALLEL := -n auto --maxprocesses 8 --dist worksteal --benchmark-disable
NEWEST_PYTHON := 3.13
NEWEST_VENV ?= .venv-$(NEWEST_PYTHON)
DEMO_MODEL := sentence-transformers/all-MiniLM-L6-v2

.PHONY: demo test test-slow test-all test-newest-python lint bench wheel-check versions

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
	$(NEWEST_VENV)/bin/python -m pytest $(PARALLEL) -m "not slow" tests/cases tests/recorder $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# OpenVINO is installed without its dependencies, to leave out its telemetry package.
bench: $(VENV)/.has-bench
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(PYTEST) tests/benchmarks --benchmark-columns=median,iqr,rounds --benchmark-sort=name $(ARGS)

wheel-check: $(VENV)/.has-dev
	$(PYTEST) tests/production/test_install.py $(ARGS)

# Needs python3.11, python3.12 and python3.13 on PATH. Each gets an environment of its own.
versions: version-oldest version-pinned version-newest

.PHONY: version-oldest version-pinned version-newest
version-oldest:
	$(MAKE) test PYTHON=python3.11 VENV=.venv-oldest PINS="torch==2.11.0 transformers==5.0.0"
version-pinned:
	$(MAKE) test PYTHON=python3.12 VENV=.venv-pinned
version-newest:
	$(MAKE) test PYTHON=python3.13 VENV=.venv-newest PINS="--upgrade torch transformers"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(NEWEST_VENV)/bin/python:
	.ci/make-environment $(NEWEST_PYTHON) $(NEWEST_VENV)

$(NEWEST_VENV)/.has-cases: pyproject.toml | $(NEWEST_VENV)/bin/python
	$(NEWEST_VENV)/bin/python -m pip install --quiet --editable ".[cases]"
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(PINS) --editable ".[$*]"
	touch $@
