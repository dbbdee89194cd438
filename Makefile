# The version in .python-version if it is installed, and otherwise python3.
VERSIONED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(VERSIONED_PYTHON) -c "" 2> /dev/null && echo $(VERSIONED_PYTHON) || echo python3)
BIN := .venv/bin
RUNTIME := .venv/.runtime-installed
DEVELOPMENT := .venv/.development-installed
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: install demo test test-slow test-all lint

install: $(DEVELOPMENT)

.venv/.created: .python-version
	$(PYTHON) -m venv --clear .venv
	touch $@

$(RUNTIME): .venv/.created pyproject.toml constraints.txt
	$(INSTALL) .
	touch $@

$(DEVELOPMENT): .venv/.created pyproject.toml constraints.txt
	$(INSTALL) ".[dev]"
	touch $@ $(RUNTIME)

demo: $(RUNTIME)
	$(BIN)/postnorm demo

test: $(DEVELOPMENT)
	$(PYTEST) -m "not slow"

test-slow: $(DEVELOPMENT)
	$(PYTEST) -m slow

test-all: test test-slow

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
