# make run            build, then run one layer on the best device (or: make run ARGS="bench")
# make test           build, then run the C++ tests, the installed C++ example and the Python tests
# make check-gpus     make test, then the expert-parallel benchmark: 8 ranks over all GPUs present
# make check-install  install outside the checkout by each route, and use what was installed
# make sanitize       the C++ tests under ASan and UBSan, and ranks as threads under TSan
# make sanitize-gpu   every kernel family under compute-sanitizer's four tools
# make lint           check format, lints and types; make format mends what it can
#
# Each sets up .venv by itself. To use an environment that has the packages of pyproject.toml's
# dependency groups already, with no network: make test PYTHON=python3

ARGS ?= run
BUILD ?= build
EVENMOE_CUDA ?= AUTO
EVENMOE_MPI ?= AUTO
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Each worker holds a CUDA context and runs two threads or more.
WORKERS ?= $(shell echo $$(( $(JOBS) > 6 ? 6 : $(JOBS) )))
PYTEST_ARGS ?=
BENCH_ARGS ?=
GPU_SANITIZERS ?= memcheck racecheck synccheck initcheck
VENV ?= .venv

ifeq ($(origin PYTHON),command line)
  needs =
else
  PYTHON := $(abspath $(VENV))/bin/python
  needs = $(VENV)/has-$(1)
  export PATH := $(abspath $(VENV))/bin:$(PATH)
endif
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

CXX_FILES = $(shell find include src python/binding tests/cpp examples \
  -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
PYTHON_FOLDERS = python tests benchmarks examples
# Going through env makes every version of make search the PATH that is set above.
CMAKE = env cmake
WITNESSED = $(BUILD)/compute/package
ADDRESS_SANITIZERS = address,undefined
CTEST_FLAGS = --parallel $(WORKERS) --output-on-failure --no-tests=error

BUILT_SOURCES = sed -nE 's,.*"file": "$(CURDIR)/((src|tests|python)/.*\.cpp)".*,\1,p' \
  $(BUILD)/compile_commands.json
# clang-tidy cannot read nvcc's command lines, so the CUDA files get flags of their own.
CUDA_ROOT = $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc)))
TIDY = xargs -P $(JOBS) -I FILE clang-tidy --quiet FILE
TIDY_EXAMPLE = -DWITH_CUDA -isystem $(CUDA_ROOT)/include
TIDY_CUDA = -x cuda --cuda-host-only --cuda-gpu-arch=sm_90a --cuda-path=$(CUDA_ROOT) \
  -Wno-unknown-cuda-version -std=c++20 -Iinclude -Isrc -isystem $(CUDA_ROOT)/include/cccl

# The arguments are the build's folder, the package's, CMake's options and the build's.
define build
$(CMAKE) -S . -B $(1) -G Ninja -DEVENMOE_CUDA=$(EVENMOE_CUDA) \
  -DEVENMOE_MPI=$(EVENMOE_MPI) -DEVENMOE_PYTHON=ON \
  -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(3)
$(CMAKE) --build $(1) --parallel $(JOBS) $(4)
$(CMAKE) --install $(1) --component python --prefix $(2)
endef

define sanitize
$(CMAKE) -S . -B $(BUILD)/$(1) -G Ninja -DEVENMOE_SANITIZE=$(2) -DCMAKE_BUILD_TYPE=None \
  -DEVENMOE_CUDA=OFF -DEVENMOE_MPI=OFF -DEVENMOE_TESTS=ON
$(CMAKE) --build $(BUILD)/$(1) --parallel $(JOBS)
env $(3) OMP_WAIT_POLICY=passive ctest --test-dir $(BUILD)/$(1) $(CTEST_FLAGS)
endef

.PHONY: run test check-gpus check-install sanitize sanitize-address sanitize-thread sanitize-gpu
.PHONY: build build-witnessed lint format clean googletest gpu
.NOTPARALLEL:

run: $(call needs,run)
	$(call build,$(BUILD),python,,--target _core)
	$(PYTHON) -m evenmoe $(ARGS)

build: $(call needs,test) googletest
	$(call build,$(BUILD),python,-DEVENMOE_TESTS=ON -DEVENMOE_WERROR=ON)

test: build
	env ctest --test-dir $(BUILD) $(CTEST_FLAGS)
	@sed -n '/: Skipped$$/,+1p' $(BUILD)/Testing/Temporary/LastTest.log  # ctest hides the reasons.
	$(CMAKE) --install $(BUILD) --prefix $(BUILD)/installed
	$(CMAKE) -S examples/cpp -B $(BUILD)/example -G Ninja \
	  -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed
	$(CMAKE) --build $(BUILD)/example
	$(BUILD)/example/moe_layer
	$(BUILD)/example/snippets
	$(PYTHON) -m pytest -n $(WORKERS) $(PYTEST_ARGS)

check-gpus: gpu test
	$(PYTHON) -m evenmoe bench --suite ep --device cuda --gpus all --ranks 8 $(BENCH_ARGS)

check-install: $(call needs,install)
	$(PYTHON) -m pytest -v tests/install $(PYTEST_ARGS)

sanitize: sanitize-address sanitize-thread

sanitize-address: $(call needs,build) googletest
	$(call sanitize,address,$(ADDRESS_SANITIZERS),UBSAN_OPTIONS=print_stacktrace=1)

# TSan cannot see how libgomp orders its threads, so each rank gets just one.
sanitize-thread: $(call needs,build) googletest
	$(call sanitize,thread,thread,TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1)

# The package with the kernels that racecheck and initcheck can follow.
build-witnessed: $(call needs,test)
	rm -rf $(WITNESSED) && mkdir -p $(WITNESSED) && cp -r python/evenmoe $(WITNESSED)
	rm -f $(WITNESSED)/evenmoe/_core.*.so
	$(call build,$(BUILD)/compute,$(WITNESSED),-DEVENMOE_COMPUTE_SANITIZER=ON,--target _core)

# initcheck must see PyTorch's kernels write, and does not support memory that processes share.
# The library probes for features, so calls may fail.
sanitize-gpu: gpu build-witnessed
	status=0; for tool in $(GPU_SANITIZERS); do \
	  [ $$tool = initcheck ] && kernels= || kernels='--kernel-name kns=evenmoe'; \
	  [ $$tool = initcheck ] && tests='cuda and not processes' || tests=cuda; \
	  case $$tool in racecheck | initcheck) first=$(abspath $(WITNESSED)): ;; *) first= ;; esac; \
	  PYTHONPATH=$$first$$PYTHONPATH PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	    compute-sanitizer --tool $$tool $$kernels \
	    --error-exitcode 1 --target-processes all --report-api-errors no \
	    $(PYTHON) -m pytest -q tests/python/layer/test_kernel_families.py -k "$$tests" $(PYTEST_ARGS) \
	    || { echo "$$tool failed" >&2; status=1; }; \
	done; exit $$status

# Without a GPU the tests would pass on the CPU alone.
gpu: build
	$(PYTHON) -m evenmoe info
	@$(PYTHON) -c 'from evenmoe import _devices; exit(len(_devices.available()) < 2)' \
	  || { echo 'This target needs a GPU that PyTorch can use, and nvcc on PATH' >&2; exit 1; }

lint: $(call needs,lint) build
	env clang-format --dry-run --Werror $(CXX_FILES)
	$(PYTHON) -m ruff format --check $(PYTHON_FOLDERS)
	$(PYTHON) -m ruff check $(PYTHON_FOLDERS)
	$(PYTHON) -m mypy
	$(BUILT_SOURCES) | $(TIDY) -p $(BUILD)
	ls examples/cpp/*.cpp | $(TIDY) -- -std=c++20 -Iinclude $(if $(CUDA_ROOT),$(TIDY_EXAMPLE))
	$(if $(CUDA_ROOT),find src -name '*.cu' | $(TIDY) -- $(TIDY_CUDA))

format: $(call needs,lint)
	env clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff check --fix-only $(PYTHON_FOLDERS)
	$(PYTHON) -m ruff format $(PYTHON_FOLDERS)

clean:
	rm -rf $(BUILD) python/evenmoe/_core.*.so

$(VENV)/bin/python:
	python3 -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	$(PYTHON) -m pip install --quiet --group $*
	touch $@

# GoogleTest is the one need of the tests that pip cannot meet.
googletest:
	@echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 \
	  || [ -n "$$GTest_ROOT$$CMAKE_PREFIX_PATH" ] \
	  || { [ "$$(id -u)" = 0 ] && apt-get update && apt-get install --yes libgtest-dev; } \
	  || { echo 'The C++ tests need GoogleTest: sudo apt-get install libgtest-dev' >&2; exit 1; }
