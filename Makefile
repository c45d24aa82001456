PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# For example, CMAKE_ARGS=-DSPARSELOOM_CUDA=OFF.
CMAKE_ARGS ?=
# For example, BENCH_ARGS="--only sparse --publish".
BENCH_ARGS ?=
PEERS = $(addprefix build/peers/,dgl fbgemm mkl pyg_lib)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export CMAKE_ARGS
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

CONFIGURE = $(BIN)/cmake -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python $(CUDA_CHOICE) $(CMAKE_ARGS)
CPP_FILES = $(shell git ls-files '*.h' '*.cpp' '*.cuh' '*.cu')

.PHONY: build demo test test-cuda-stand-in test-sanitize test-readers test-races test-full gpu-check gpu-bench lint format bench wheel clean

build: $(VENV)/.requirements
	$(CONFIGURE) -B build
	$(BIN)/cmake --build build
	@$(MAKE) --no-print-directory $(VENV)/.editable

# A first build for the demo leaves out the CUDA kernels, unless there is a GPU.
demo: CUDA_CHOICE = $(shell test -e build/CMakeCache.txt || nvidia-smi -L >/dev/null 2>&1 || echo -DSPARSELOOM_CUDA=OFF)
demo: build
	$(BIN)/python examples/demo/run.py

test test-cuda-stand-in: CMAKE_ARGS += -DSPARSELOOM_TESTS=ON
test: $(VENV)/.requirements-dev build
	$(BIN)/ctest --test-dir build --output-on-failure
	$(BIN)/python -m pytest

test-cuda-stand-in: $(VENV)/.requirements-dev build
	test -d build/stand-in || { echo "The stand-in needs x86-64 and CMAKE_ARGS=-DSPARSELOOM_CUDA=ON." >&2; exit 2; }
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

test-full: $(VENV)/.requirements-wheel test test-cuda-stand-in test-sanitize test-readers test-races
	$(BIN)/python -m pytest -m slow
	tools/test_installs.sh
	tools/test_oldest_torch.sh

# Uses the torch that $(PYTHON) already has. See docs/cuda-tests.md for the STAGES.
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

bench: $(VENV)/.requirements-dev build $(PEERS)
	$(BIN)/python benchmarks/run_all.py $(BENCH_ARGS)

wheel: $(VENV)/.requirements-wheel
	$(BIN)/python tools/build_wheel.py dist

clean:
	rm -rf build build-* torch_ext/sparseloom/bin torch_ext/sparseloom/lib

build/peers/%:
	-PYTHON=$(PYTHON) benchmarks/install_peer.sh $* $(CURDIR)/$@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.requirements: requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	@touch $@

$(VENV)/.requirements-%: requirements-%.txt $(VENV)/.requirements
	$(BIN)/python -m pip install -r $<
	@touch $@

$(VENV)/.editable: setup.py pyproject.toml
	$(BIN)/python -m pip install --no-build-isolation --no-deps --editable .
	ln -sf $(CURDIR)/torch_ext/sparseloom/bin/sparseloom $(BIN)/sparseloom
	@touch $@
