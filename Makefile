# Needs g++ 12 or newer and Python 3.11 or newer with its headers; the tests also need GoogleTest.
# Everything else is installed into $(VENV) and $(CURRENT_VENV) on first use.
# `make wheel` needs only Python, and installs its own compiler into $(BUILD)/wheel.

PYTHON ?= python3
VENV ?= .venv
CURRENT_VENV ?= .venv-current
BUILD ?= build
DIST ?= dist
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

WHEEL := $(abspath $(BUILD))/wheel
TOOLCHAIN := $(WHEEL)/toolchain
VLLM := $(abspath $(BUILD))/vllm

INSTALL = $(BIN)/python -m pip install --no-compile
# The package is editable, and its extension module is built by BUILD_MODULE, so that rebuilds are incremental.
EDITABLE = --config-settings=wheel.cmake=false --editable
# Sorted by their count of tests, the files would end with a long one and an idle worker.
IN_PARALLEL = -n 2 --dist loadfile --no-loadscope-reorder
CONFIGURE = $(BIN)/cmake -S . -G Ninja --log-level=WARNING -DFOVEAL_BUILD_PYTHON=ON \
  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DPython_EXECUTABLE=$(BIN)/python \
  -DCMAKE_PREFIX_PATH="$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')"
COMPILE = $(BIN)/cmake --build $(BUILD) -j $(JOBS) --target
define BUILD_MODULE
$(CONFIGURE) -B $(BUILD)
$(COMPILE) _native
$(BIN)/cmake --install $(BUILD) --component python --prefix python
endef

CXX_FILES = $(shell find include src tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
HOST_SOURCES = $(filter %.cpp,$(CXX_FILES))
DEVICE_SOURCES = $(filter %.cuh %.cu,$(CXX_FILES))
DEVICE_FLAGS = -x cuda --cuda-device-only --cuda-gpu-arch=sm_90a -nocudainc -nocudalib -nostdinc -std=c++20 \
  -Wno-pragma-once-outside-header -Isrc -include .ci/nvrtc_prelude.h
# omp.h comes from g++, whose std::stable_sort calls a function that it has itself deprecated.
HOST_FLAGS = -idirafter$(shell $(CXX) -print-file-name=include) -Wno-deprecated-declarations
TIDY = xargs -P $(JOBS) -I {} $(BIN)/clang-tidy --quiet {}

# The tests of code that depends on the version of PyTorch or transformers. The longest file starts first.
CURRENT_TESTS = $(patsubst %,tests/compat/test_%.py,transformers_sweep transformers_packing transformers \
  transformers_towers transformers_batching transformers_waits transformers_guide transformers_latent sdpa \
  sdpa_switch sdpa_clients flash_attn flash_attn_clients flash_attn_3 flash_attn_passes flash_attn_rotary xformers) \
  $(patsubst %,tests/%.py,distributed/test_distributed distributed/test_distributed_indices pytorch/test_compile \
  pytorch/test_autograd pytorch/test_call_paths api/test_explicit api/test_options api/test_refusals \
  api/test_backend_choice caches/test_append operations/test_evoformer_calls operations/test_softmax \
  operations/test_merge masks/test_mask_builders masks/test_mask_fit cli/test_warm cli/test_cli)

.PHONY: build demo wheel test test-quick test-python test-current test-vllm test-cpp test-package lint \
  lint-python lint-host lint-device format
.NOTPARALLEL:

$(VENV)/demo: EXTRAS = build,demo,oldest-torch
$(VENV)/installed: EXTRAS = dev
$(VENV)/demo $(VENV)/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(EDITABLE) '.[$(EXTRAS)]'
	touch $@

$(VENV)/clients: $(VENV)/installed
	$(INSTALL) $(EDITABLE) '.[dev,clients]'
	$(INSTALL) --no-deps openfold3==0.5.0 boltz==2.2.1 protenix==2.0.0
	touch $@

# The extension module does not link to PyTorch, so the same build serves both environments.
$(CURRENT_VENV)/installed: pyproject.toml | $(VENV)/installed
	test -x $(CURRENT_VENV)/bin/python || $(BIN)/python -m venv $(CURRENT_VENV)
	$(CURRENT_VENV)/bin/python -m pip install --no-compile $(EDITABLE) '.[current]'
	touch $@

# vLLM goes in a folder of its own, so that it borrows the current PyTorch and changes no environment.
$(VLLM)/installed: tests/vllm_backend/requirements.txt | $(CURRENT_VENV)/installed
	rm -rf $(VLLM)
	$(CURRENT_VENV)/bin/python -m pip install --no-compile --no-deps --target $(VLLM) -r $<
	touch $@

$(WHEEL)/installed: pyproject.toml scripts/wheel_toolchain.py
	$(PYTHON) -m venv $(WHEEL)/rattler
	$(WHEEL)/rattler/bin/python -m pip install py-rattler==0.30.0
	$(WHEEL)/rattler/bin/python scripts/wheel_toolchain.py $(TOOLCHAIN)
	$(TOOLCHAIN)/bin/python -I -m pip install --no-compile $(EDITABLE) '.[wheel]'
	touch $@

build: $(VENV)/installed
	$(BUILD_MODULE)

demo: $(VENV)/demo
	$(BUILD_MODULE)
	$(BIN)/foveal demo

# Flags from the environment are cleared, since one such as -march=native would tie the wheel to one CPU.
wheel: $(WHEEL)/installed
	rm -rf $(WHEEL)/unchecked
	PATH="$(TOOLCHAIN)/bin:$$PATH" CXX=x86_64-conda-linux-gnu-g++ CXXFLAGS= LDFLAGS= CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
	  python -I -m build --wheel --no-isolation --outdir $(WHEEL)/unchecked -Cwheel.py-api=cp312 \
	  -Cbuild-dir=$(WHEEL)/cmake -Ccmake.define.FOVEAL_WHEEL_TOOLCHAIN=$(TOOLCHAIN)
	$(TOOLCHAIN)/bin/abi3audit --strict $(WHEEL)/unchecked/*.whl
	PATH="$(TOOLCHAIN)/bin:$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --wheel-dir $(DIST) $(WHEEL)/unchecked/*.whl

test: test-cpp test-package test-python test-current test-vllm

test-quick: build
	$(BIN)/pytest -m 'not slow' $(PYTEST_ARGS)

test-python: build $(VENV)/clients
	$(BIN)/pytest $(IN_PARALLEL) $(PYTEST_ARGS)
	$(BIN)/pytest tests/soak/test_families.py::test_the_families_launch_every_kernel

test-current: build $(CURRENT_VENV)/installed
	$(CURRENT_VENV)/bin/pytest $(IN_PARALLEL) $(CURRENT_TESTS) $(PYTEST_ARGS)

test-vllm: build $(CURRENT_VENV)/installed $(VLLM)/installed
	PYTHONPATH=$(VLLM) $(CURRENT_VENV)/bin/pytest $(IN_PARALLEL) tests/vllm_backend $(PYTEST_ARGS)

test-cpp: $(VENV)/installed
	$(CONFIGURE) -B $(BUILD) -DFOVEAL_BUILD_TESTS=ON
	$(COMPILE) foveal_tests
	$(BUILD)/foveal_tests --gtest_brief=1

# Builds the C++ example the way a user would, against an installed copy.
test-package: build
	rm -rf $(BUILD)/installed $(BUILD)/example
	$(BIN)/cmake --install $(BUILD) --prefix $(BUILD)/installed
	$(BIN)/cmake -S examples/cpp -B $(BUILD)/example -G Ninja -DCMAKE_PREFIX_PATH=$(abspath $(BUILD))/installed
	$(BIN)/cmake --build $(BUILD)/example
	$(BUILD)/example/causal_attention

lint: lint-python lint-device lint-host

lint-python: $(VENV)/installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# Precompiled headers would hide a missing #include.
lint-host: $(VENV)/installed
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(CONFIGURE) -B $(BUILD)/lint -DFOVEAL_BUILD_TESTS=ON -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	@printf '%s\n' $(HOST_SOURCES) | $(TIDY) -p $(BUILD)/lint $(addprefix --extra-arg=,$(HOST_FLAGS))

lint-device: $(VENV)/installed
	@printf '%s\n' $(DEVICE_SOURCES) | $(TIDY) -- $(DEVICE_FLAGS)

format: $(VENV)/installed
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)
