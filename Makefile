# make run            build, then run one layer on the best device (or: make run ARGS="bench")
# make test           build, then run the C++ tests, the installed C++ example and the Python tests
# make wheel          build dist/*.whl: one manylinux wheel with the CUDA kernels, for every Python
# make docs           build the manual into build/site
# make check-gpus     make test, then the expert-parallel benchmark: 8 ranks over all GPUs present
# make check-small-gpu
#                     the GPU tests on sm_80's PTX, as on a GPU with 28 SMs of 99 KiB each
# make check-hosts    run evenmoe inside the real engines, trainers and quantisers (or: HOSTS=vllm)
# make check-install  install outside the checkout by each route, and use what was installed
# make sanitize       the C++ tests under ASan and UBSan, and ranks as threads under TSan
# make sanitize-gpu   every kernel family under compute-sanitizer's four tools
# make lint           check format, lints, imports and types; make format mends what it can
#
# Each sets up .venv by itself. To use an environment that has the packages of pyproject.toml's
# dependency groups already, with no network: make test PYTHON=python3
# To choose the GPUs to compile for: make wheel TORCH_CUDA_ARCH_LIST="8.0 9.0+PTX"

ARGS ?= run
BUILD ?= build
DIST ?= dist
EVENMOE_ABI3 ?= OFF
EVENMOE_CUDA ?= AUTO
EVENMOE_MPI ?= AUTO
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# pytest's processes. Each runs two threads or more, and those of the GPU hold a CUDA context.
WORKERS ?= $(shell echo $$(( $(JOBS) > 6 ? 6 : $(JOBS) )))
GPU_WORKERS ?= $(shell echo $$(( $(JOBS) > 9 ? 9 : $(JOBS) )))
HAS_GPU ?= $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 -o '^GPU')
# Those of this machine that can run the kernels, such as 8.9. The targets compile for no others.
OWN_GPUS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
  | grep -xE '([89]|[0-9]{2})\.[0-9]' | sort -u)
PYTEST_ARGS ?=
BENCH_ARGS ?=
SMALL_SM ?= 80
GPU_SANITIZERS ?= memcheck racecheck synccheck initcheck
VENV ?= .venv
HOSTS ?= vllm sglang torchtitan megatron quantizers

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
# Going through env makes every version of make search the PATH that is set above. Ninja and ctest
# get their number of jobs from us, and not from make's job server.
CMAKE = env -u MAKEFLAGS cmake
CTEST = env -u MAKEFLAGS ctest --parallel $(WORKERS) --output-on-failure --no-tests=error
UV = $(PYTHON) -m uv --quiet
PYTEST = $(PYTHON) -m pytest $(PYTEST_ARGS)
SMALL_GPU = $(BUILD)/small/package
RACECHECK = $(BUILD)/compute/package
ADDRESS_SANITIZERS = address,undefined

# Makes these targets side by side.
TOGETHER = $(MAKE) --no-print-directory --keep-going --jobs=$(JOBS)

BUILT_SOURCES = sed -nE 's,.*"file": "$(CURDIR)/((src|tests|python)/.*\.cpp)".*,\1,p' \
  $(BUILD)/compile_commands.json | sort -u
# clang-tidy cannot read nvcc's command lines, so the CUDA files get flags of their own.
CUDA_ROOT = $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc)))
TIDY = xargs -P $(JOBS) -I FILE clang-tidy --quiet FILE
TIDY_EXAMPLE = -DWITH_CUDA -isystem $(CUDA_ROOT)/include
TIDY_CUDA = -x cuda --cuda-host-only --cuda-gpu-arch=sm_90a --cuda-path=$(CUDA_ROOT) \
  -Wno-unknown-cuda-version -std=c++20 -Iinclude -Isrc -isystem $(CUDA_ROOT)/include/cccl

# The arguments are the build's folder and CMake's options. The environment's architectures replace
# the last ones.
configure = TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-$(OWN_GPUS)}" \
  $(CMAKE) -S . -B $(1) -G Ninja -UCMAKE_CUDA_ARCHITECTURES -DEVENMOE_PRECOMPILE=ON \
  -DEVENMOE_ABI3=$(EVENMOE_ABI3) -DEVENMOE_CUDA=$(EVENMOE_CUDA) -DEVENMOE_MPI=$(EVENMOE_MPI) \
  -DEVENMOE_PYTHON=ON -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(2)

# The arguments are the build's folder, the package's and the build's options. An extension for
# another ABI could hide the new one.
define build
$(CMAKE) --build $(1) --parallel $(JOBS) $(3)
rm -f $(2)/evenmoe/_core.*.so
$(CMAKE) --install $(1) --component python --prefix $(2)
endef

define sanitize
$(CMAKE) -S . -B $(BUILD)/$(1) -G Ninja -DEVENMOE_SANITIZE=$(2) -DCMAKE_BUILD_TYPE=None \
  -DEVENMOE_CUDA=OFF -DEVENMOE_MPI=OFF -DEVENMOE_PRECOMPILE=ON -DEVENMOE_TESTS=ON
$(CMAKE) --build $(BUILD)/$(1) --parallel $(JOBS)
$(3) OMP_WAIT_POLICY=passive $(CTEST) --test-dir $(BUILD)/$(1)
endef

.PHONY: run configure build prepare test test-cpp test-example test-python wheel docs check-gpus
.PHONY: check-small-gpu check-hosts
.PHONY: check-install sanitize sanitize-address sanitize-thread build-racecheck sanitize-gpu gpu
.PHONY: build-tests test-python-cpu test-python-gpu lint lint-cpp lint-python format clean googletest
# The targets on one command line share a build folder and pip's environment.
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

run: $(call needs,run)
	$(call configure,$(BUILD))
	$(call build,$(BUILD),python,--target _core)
	$(PYTHON) -m evenmoe $(ARGS)

configure: $(call needs,build) googletest
	$(call configure,$(BUILD),-DEVENMOE_TESTS=ON -DEVENMOE_WERROR=ON)

build: configure
	$(call build,$(BUILD),python,--target _core)

build-tests: build
	$(CMAKE) --build $(BUILD) --parallel $(JOBS)

# All that the tests and the linters need, so that the two can then run side by side.
prepare:
	+$(TOGETHER) build $(call needs,lint)

# pip fetches PyTorch while the kernels compile, and the C++ tests compile while pytest starts.
test:
	+$(TOGETHER) test-cpp test-example test-python

test-cpp: build-tests
	$(CTEST) --test-dir $(BUILD)
	@sed -n '/: Skipped$$/,+1p' $(BUILD)/Testing/Temporary/LastTest.log  # ctest hides the reasons.

test-example: build-tests
	$(CMAKE) --install $(BUILD) --prefix $(BUILD)/installed >/dev/null
	$(CMAKE) -S examples/cpp -B $(BUILD)/example -G Ninja \
	  -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed
	$(CMAKE) --build $(BUILD)/example
	$(BUILD)/example/moe_layer
	$(BUILD)/example/snippets

ifeq ($(HAS_GPU),)
test-python: build $(call needs,test)
	$(PYTEST) -n $(WORKERS)
else
# The CPU's tests run beside the GPU's. PYTEST_ARGS may leave one of the two without any.
test-python: test-python-cpu test-python-gpu
test-python-cpu: build $(call needs,test)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -n $(WORKERS) -m 'not gpu' || [ $$? = 5 ]
test-python-gpu: build $(call needs,test)
	$(PYTEST) -n $(GPU_WORKERS) -m gpu || [ $$? = 5 ]
endif

# An everyday build compiles for fewer. The environment's own choice comes first.
wheel: export TORCH_CUDA_ARCH_LIST ?= 8.0 8.9 9.0+PTX 10.0 12.0
# A missing nvcc is an error here. The core must run on PyTorch's libgomp, and so brings no copy.
wheel: $(call needs,wheel)
	rm -f $(BUILD)/wheel/*.whl
	EVENMOE_CUDA=$(EVENMOE_CUDA:AUTO=ON) CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m build \
	  --wheel --no-isolation --outdir $(BUILD)/wheel -C build-dir=$(BUILD)/wheel/build \
	  -C cmake.args=-UCMAKE_CUDA_ARCHITECTURES -C cmake.define.EVENMOE_ABI3=ON -C wheel.py-api=cp311
	$(PYTHON) -m auditwheel repair --exclude libgomp.so.1 --wheel-dir $(DIST) $(BUILD)/wheel/*.whl

docs: $(call needs,docs)
	$(PYTHON) -m mkdocs build --strict

check-gpus: gpu test
	$(PYTHON) -m evenmoe bench --suite ep --device cuda --gpus all --ranks 8 $(BENCH_ARGS)

# So that a larger GPU runs the very code that the smaller ones get.
check-small-gpu: gpu $(call needs,test)
	rm -rf $(SMALL_GPU) && mkdir -p $(SMALL_GPU) && cp -r python/evenmoe $(SMALL_GPU)
	$(call configure,$(BUILD)/small,-DEVENMOE_SMALL_GPU=ON -DCMAKE_CUDA_ARCHITECTURES=$(SMALL_SM)-virtual)
	$(call build,$(BUILD)/small,$(SMALL_GPU),--target _core)
	CUDA_CACHE_MAXSIZE=4294967296 PYTHONPATH=$(abspath $(SMALL_GPU)):$$PYTHONPATH \
	  $(PYTEST) -n $(GPU_WORKERS) -m gpu

check-hosts: $(HOSTS:%=check-host-%)

# One extension serves every host's Python and PyTorch.
check-host-%: EVENMOE_ABI3 = ON
check-host-%: build $(VENV)/hosts/%/ready
	$(VENV)/hosts/$*/bin/python -m pytest tests/hosts/$* $(PYTEST_ARGS)

check-install: $(call needs,install)
	$(PYTHON) -m pytest -v tests/install $(PYTEST_ARGS)

sanitize: sanitize-address sanitize-thread

sanitize-address: $(call needs,build) googletest
	$(call sanitize,address,$(ADDRESS_SANITIZERS),UBSAN_OPTIONS=print_stacktrace=1)

# TSan cannot see how libgomp orders its threads, so each rank gets just one.
sanitize-thread: $(call needs,build) googletest
	$(call sanitize,thread,thread,TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1)

# The package with the kernels that racecheck and initcheck can follow.
build-racecheck: $(call needs,test)
	rm -rf $(RACECHECK) && mkdir -p $(RACECHECK) && cp -r python/evenmoe $(RACECHECK)
	$(call configure,$(BUILD)/compute,-DEVENMOE_COMPUTE_SANITIZER=ON)
	$(call build,$(BUILD)/compute,$(RACECHECK),--target _core)

# initcheck must see PyTorch's kernels write, and does not support memory that processes share.
# The library probes for features, so calls may fail.
sanitize-gpu: gpu build-racecheck
	status=0; for tool in $(GPU_SANITIZERS); do \
	  [ $$tool = initcheck ] && kernels= || kernels='--kernel-name kns=evenmoe'; \
	  [ $$tool = initcheck ] && tests='cuda and not processes' || tests=cuda; \
	  case $$tool in racecheck | initcheck) first=$(abspath $(RACECHECK)): ;; *) first= ;; esac; \
	  PYTHONPATH=$$first$$PYTHONPATH PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	    compute-sanitizer --tool $$tool $$kernels \
	    --error-exitcode 1 --target-processes all --report-api-errors no \
	    $(PYTHON) -m pytest -q tests/python/layer/test_kernel_families.py -k "$$tests" $(PYTEST_ARGS) \
	    || { echo "$$tool failed" >&2; status=1; }; \
	done; exit $$status

# Without a GPU the tests would pass on the CPU alone.
gpu: build $(call needs,run)
	$(PYTHON) -m evenmoe info
	@$(PYTHON) -c 'from evenmoe._torch import devices; exit(len(devices.available()) < 2)' \
	  || { echo 'This target needs a GPU that PyTorch can use, and nvcc on PATH' >&2; exit 1; }

lint: $(call needs,lint)
	+$(TOGETHER) lint-python lint-cpp

# The extension's stubs come from its own signatures.
lint-python: $(call needs,lint) build
	$(PYTHON) -m nanobind.stubgen --quiet -m evenmoe._core -o python/evenmoe/_core.pyi
	$(PYTHON) -m ruff format --check $(PYTHON_FOLDERS)
	$(PYTHON) -m ruff check $(PYTHON_FOLDERS)
	env lint-imports --no-cache
	$(PYTHON) -m mypy

# clang cannot read GCC's precompiled headers. Without them it also finds a missing #include.
# nanobind defines a macro as a package's name, which clang-tidy would take for a subtraction.
lint-cpp: $(call needs,lint) configure
	env clang-format --dry-run --Werror $(CXX_FILES)
	mkdir -p $(BUILD)/tidy
	sed -E 's/ -include [^ ]*cmake_pch.hxx//; s/=nanobind-backend/=backend/' \
	  $(BUILD)/compile_commands.json >$(BUILD)/tidy/compile_commands.json
	$(BUILT_SOURCES) | $(TIDY) -p $(BUILD)/tidy
	ls examples/cpp/*.cpp | $(TIDY) -- -std=c++20 -Iinclude $(if $(CUDA_ROOT),$(TIDY_EXAMPLE))
	$(if $(CUDA_ROOT),find src -name '*.cu' | $(TIDY) -- $(TIDY_CUDA))

format: $(call needs,lint)
	env clang-format -i $(CXX_FILES)
	$(PYTHON) -m ruff check --fix-only $(PYTHON_FOLDERS)
	$(PYTHON) -m ruff format $(PYTHON_FOLDERS)

clean:
	rm -rf $(BUILD) python/evenmoe/_core.*.so python/evenmoe/_core.pyi

$(VENV)/has-build: pyproject.toml
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	$(PYTHON) -m pip install --quiet --group build
	touch $@

$(VENV)/has-%: pyproject.toml | $(VENV)/has-build
	$(PYTHON) -m pip install --quiet --group $*
	touch $@

# requirements.txt lists every package, since a host's own list brings gigabytes of GPU kernels.
# evenmoe is installed for its entry points alone, and imported from python/.
.PRECIOUS: $(VENV)/has-% $(VENV)/hosts/%/ready
$(VENV)/hosts/%/ready: tests/hosts/%/requirements.txt pyproject.toml | $(call needs,hosts)
	$(UV) venv --clear --directory tests/hosts/$* --no-project $(abspath $(@D))
	$(UV) pip install --python $(@D) --no-deps --requirements $< --editable . \
	  -C wheel.cmake=false -C editable.mode=inplace
	touch $@

# GoogleTest is the one need of the tests that pip cannot meet.
googletest:
	@echo '#include <gtest/gtest.h>' | $(CXX) -std=c++20 -E -x c++ - >/dev/null 2>&1 \
	  || [ -n "$$GTest_ROOT$$CMAKE_PREFIX_PATH" ] \
	  || { [ "$$(id -u)" = 0 ] && apt-get update && apt-get install --yes libgtest-dev; } \
	  || { echo 'The C++ tests need GoogleTest: sudo apt-get install libgtest-dev' >&2; exit 1; }
