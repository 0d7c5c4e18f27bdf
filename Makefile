# Every target sets up .venv itself.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --quiet
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
CPP := $(shell find cc examples verify tests -name '*.h' -o -name '*.cc' -o -name '*.cu')

.PHONY: demo test test-slow test-gpu test-no-library lint benchmark build

# TensorFlow's start-up messages, which no log level silences fully, are shown only after a failure.
demo: build
	@$(BIN)/python -m examples.digits 2>build/demo.log || { cat build/demo.log >&2; exit 1; }

test: build
	$(PYTEST)

# What only a release needs. One test takes about 16 GB.
test-slow: build
	$(PYTEST) -m slow

# Tests of the package itself, on a copy that has no library and so runs stock ops. Other programs
# and XLA see stock ops in any case.
WITHOUT_LIBRARY := accuracy api autodiff fused graphs keras patch
test-no-library: .venv/ready
	rm -rf build/no-library && mkdir -p build/no-library
	cp -r tf_gelu cc tests verify tools build_support benchmarks examples docs *.md LICENSE pyproject.toml \
	  build/no-library
	rm -f build/no-library/tf_gelu/*.so
	cd build/no-library && TF_GELU_TEST_NO_LIBRARY=1 ../../$(PYTEST) \
	  -m 'not (kernels or native or slow)' $(WITHOUT_LIBRARY:%=tests/test_%.py)

# Stops before the tests unless a kernel ran on a GPU.
test-gpu: export TF_GELU_CUDA := 1
test-gpu: build
	$(PIP_INSTALL) --group tensorflow 'tensorflow[and-cuda]'
	$(BIN)/python -m tf_gelu --gpu
	$(PYTEST)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CPP)

benchmark: build
	$(PIP_INSTALL) --group benchmark
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.report

# Compiles what has changed, and leaves the library in tf_gelu/.
build: .venv/ready
	@$(BIN)/python -m build_support.compiler

# The install leaves compiling to `build`, which shows its progress and stops at an error.
.venv/ready: pyproject.toml
	@echo "Installing TensorFlow and the development tools into .venv"
	@$(PYTHON) -m venv .venv
	@$(PIP_INSTALL) --upgrade pip
	@$(PIP_INSTALL) --group tensorflow --group build --group test --group lint
	@$(PIP_INSTALL) --no-deps --group test-no-deps
	@TF_GELU_KERNELS=0 $(PIP_INSTALL) --editable .
	@touch $@
