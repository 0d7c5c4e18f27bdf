# `make demo` and `make test` set up .venv themselves.
PYTHON ?= python3
BIN := .venv/bin
CPP := $(shell find cc verify tests -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: demo test lint benchmark build

demo: build
	$(BIN)/python -m examples.digits

test: build
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CPP)

benchmark: build
	$(BIN)/pip install --quiet --group benchmark
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.report

# Compiles what has changed, and leaves the library in tf_gelu/.
build: .venv/ready
	$(BIN)/python -m build_support.compiler

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --quiet --group tensorflow --group test --group lint
	$(BIN)/pip install --quiet --editable .
	touch $@
