PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# For example, CMAKE_ARGS=-DSPARSELOOM_CUDA=OFF.
CMAKE_ARGS ?=
# For example, BENCH_ARGS="--only sparse --publish".
BENCH_ARGS ?=
export FBGEMM_PYTHON ?= build/fbgemm/bin/python

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export CMAKE_ARGS
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CONFIGURE = $(BIN)/cmake -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python $(CMAKE_ARGS)
CPP_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')

.PHONY: build demo test test-cuda-stand-in test-sanitize test-readers test-races test-full gpu-check gpu-bench lint format bench clean

build: $(VENV)/.requirements
	$(CONFIGURE) -B build
	$(BIN)/cmake --build build
	@$(MAKE) --no-print-directory $(VENV)/.editable

demo: build
	$(BIN)/python examples/demo/run.py

test test-cuda-stand-in: CMAKE_ARGS += -DSPARSELOOM_TESTS=ON
test: $(VENV)/.requirements-dev build
	$(BIN)/ctest --test-dir build --output-on-failure
	$(BIN)/python -m pytest

test-cuda-stand-in: $(VENV)/.requirements-dev build
	test -d build/stand-in || { echo "The stand-in needs a build with CUDA, on x86-64." >&2; exit 2; }
	PYTHONPATH=$(CURDIR)/build/stand-in $(BIN)/python -m pytest -m 'gpu and not slow'

CONFIGURE_SANITIZED = $(CONFIGURE) -B build/$@ -DSPARSELOOM_SANITIZE=$(SANITIZERS) \
  -DSPARSELOOM_TESTS=ON -DSPARSELOOM_WERROR=OFF -DSPARSELOOM_CUDA=OFF \
  -DSPARSELOOM_PACKAGE_DIR=$(CURDIR)/build/$@/package

test-sanitize test-readers: SANITIZERS = address,undefined
test-races: SANITIZERS = thread
test-sanitize test-races: $(VENV)/.requirements
	$(CONFIGURE_SANITIZED) -DSPARSELOOM_TRAINER=OFF
	$(BIN)/cmake --build build/$@
	ATEN_CPU_CAPABILITY=avx2 $(BIN)/ctest --test-dir build/$@ --output-on-failure

test-readers: $(VENV)/.requirements
	$(CONFIGURE_SANITIZED)
	$(BIN)/cmake --build build/$@ --target sparseloom_data_tests
	$(BIN)/ctest --test-dir build/$@ --output-on-failure --tests-regex sparseloom_data_tests

test-full: test test-cuda-stand-in test-sanitize test-readers test-races
	$(BIN)/python -m pytest -m slow
	tools/test_installs.sh
	tools/test_oldest_torch.sh

# Uses the torch that $(PYTHON) already has. See docs/cuda.md for the STAGES.
gpu-check:
	$(PYTHON) tools/gpu_check.py $(STAGES) $(if $(RESULTS),--results $(RESULTS))

gpu-bench: STAGES = build bench
gpu-bench: gpu-check

lint: $(VENV)/.requirements-dev
	$(BIN)/python tools/check_layout.py
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(CONFIGURE) -B build -DSPARSELOOM_TESTS=ON
	$(BIN)/python tools/lint_cpp.py

format: $(VENV)/.requirements-dev
	$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff format

bench: $(VENV)/.requirements-dev build $(FBGEMM_PYTHON)
	$(BIN)/python benchmarks/run_all.py $(BENCH_ARGS)

clean:
	rm -rf build build-* torch_ext/sparseloom/bin torch_ext/sparseloom/lib

# FBGEMM is tied to another torch. Where it cannot be installed, the benchmarks say so.
build/fbgemm/bin/python:
	$(PYTHON) -m venv build/fbgemm
	-$@ -m pip install 'torch==2.14.*' numpy 'fbgemm-gpu-cpu==1.9.*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.requirements: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	@touch $@

$(VENV)/.requirements-dev: requirements-dev.txt $(VENV)/.requirements
	$(BIN)/python -m pip install -r $<
	@touch $@

$(VENV)/.editable: setup.py pyproject.toml
	$(BIN)/python -m pip install --no-build-isolation --no-deps --editable .
	ln -sf $(CURDIR)/torch_ext/sparseloom/bin/sparseloom $(BIN)/sparseloom
	@touch $@
