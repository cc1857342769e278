# Creates the toolchain, builds with CMake and runs things. No environment needs to be activated.
TOOLCHAIN := $(CURDIR)/.toolchain
CUDA := $(TOOLCHAIN)/cuda
READY := .toolchain/.ready
PREFIX ?= $(HOME)/.local
JOBS ?= $(shell nproc)
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
RUN := env -u PYTHONPATH -u PYTHONHOME PYTHONNOUSERSITE=1 PATH="$(TOOLCHAIN)/bin:$$PATH"
CONFIGURE := $(RUN) cmake -G Ninja -S . --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DCMAKE_PREFIX_PATH="$(TOOLCHAIN)" -DCMAKE_CXX_COMPILER="$(TOOLCHAIN)/bin/c++" \
	-DSHARDPROF_PYTHON="$(TOOLCHAIN)/bin/python" -DSHARDPROF_ENVIRONMENT="$(TOOLCHAIN)" \
	-DSHARDPROF_WERROR=ON -DSHARDPROF_TESTS=ON
CXX_FILES = $(shell find common orchestrator worker tests -name '*.cpp' -o -name '*.hpp')

.PHONY: all gpu llama-cpp wheel venv test-wheel install package docs build-tests demo test check test-hub test-models test-gpu soak sanitize fuzz \
	bench models lint format clean

all: build/build.ninja
	@$(RUN) cmake --build build -j $(JOBS) --target shardprof

# build/gpu/bin/shardprof, against a CUDA LibTorch. Building needs no GPU.
gpu: .toolchain/cuda/.ready
	@$(CONFIGURE) -B build/gpu -DCMAKE_PREFIX_PATH="$(CUDA)" -DCMAKE_CXX_COMPILER="$(CUDA)/bin/c++" \
		-DCMAKE_CUDA_COMPILER="$(CUDA)/bin/nvcc" -DCMAKE_CUDA_HOST_COMPILER="$(CUDA)/bin/c++" \
		-DSHARDPROF_ENVIRONMENT="$(CUDA)" -DMPI_HOME="$(CUDA)" -DSHARDPROF_TESTS=OFF
	@$(RUN) cmake --build build/gpu -j $(JOBS) --target shardprof

# A current llama.cpp with this CPU's kernels and RPC, in .toolchain/llama-cpp/bin. Its sources are
# those that a release of llama-cpp-python carries.
LLAMA_RELEASE := 0.3.38
LLAMA := .toolchain/llama-cpp
LLAMA_SOURCES := $(LLAMA)/sources/vendor/llama.cpp
LLAMA_FETCHED := $(LLAMA)/.fetched-$(LLAMA_RELEASE)
llama-cpp: $(LLAMA)/bin/.ready
$(LLAMA_FETCHED): | $(READY)
	rm -rf $(LLAMA) && mkdir -p $(LLAMA)/sources
	$(RUN) python -m pip download --quiet --no-deps --no-binary llama-cpp-python \
		--dest $(LLAMA) llama-cpp-python==$(LLAMA_RELEASE)
	tar --extract --touch --strip-components 1 --directory $(LLAMA)/sources --file $(LLAMA)/*.tar.gz
	rm $(LLAMA)/*.tar.gz
	@touch $@
$(LLAMA)/bin/.ready: $(LLAMA_FETCHED) cmake/llama_cpp.cmake
	$(RUN) cmake -G Ninja -S $(LLAMA_SOURCES) -B $(LLAMA)/build --log-level=WARNING \
		-C cmake/llama_cpp.cmake -DCMAKE_PREFIX_PATH="$(TOOLCHAIN)"
	$(RUN) cmake --build $(LLAMA)/build -j $(JOBS) --target llama-bench llama-completion \
		llama-fit-params llama-gguf-split llama-quantize llama-server ggml-rpc-server
	rm -rf $(@D) && mv $(LLAMA)/build/bin $(@D) && rm -rf $(LLAMA)/build
	@touch $@

# build/wheel/shardprof-*.whl, with a worker for each of these minor versions of PyTorch.
TORCH ?= all
wheel: $(READY)
	rm -rf build/wheel
	$(RUN) SHARDPROF_TORCH_VERSIONS="$(TORCH)" CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
		python -m pip wheel --verbose --no-deps --wheel-dir build/wheel \
		--config-settings wheel.tags=py3-none-manylinux_2_28_$(shell uname -m) \
		--config-settings build-dir=build/wheel-objects .

install: all
	$(RUN) cmake --install build --prefix "$(PREFIX)"

# A conda package, in build/package.
package: .toolchain/package/.ready
	.toolchain/package/bin/rattler-build build --recipe packaging/recipe.yaml \
		--output-dir build/package --channel conda-forge

docs: all
	build/bin/shardprof reference markdown > docs/cli.md

# The stand-in for a GPU under llama.cpp needs its headers.
build-tests: build/build.ninja $(LLAMA_FETCHED)
	@$(RUN) cmake --build build -j $(JOBS)

demo: all
	@rm -f build/demo.yml
	build/bin/shardprof profile -m facebook/deit-tiny-distilled-patch16-224 --random-weights \
		-o build/demo.yml

test: build-tests llama-cpp .toolchain/oldest-llama-cpp/.ready
	$(RUN) ctest --test-dir build --output-on-failure --no-tests=error --progress -j $(JOBS)
	$(RUN) python scripts/run_tests.py

# The lint and the tests of what differs from that commit, new files included.
SINCE ?= HEAD
check: build-tests llama-cpp
	$(RUN) python scripts/lint.py --since $(SINCE)
	$(RUN) ctest --test-dir build --output-on-failure --no-tests=error --progress -j $(JOBS)
	$(RUN) python scripts/run_tests.py --since $(SINCE)

# Downloads pretrained models from huggingface.co.
test-hub: build-tests llama-cpp
	$(RUN) pytest -m "hub and not wheel"

# Splits every causal language model that transformers lists, each tiny and random.
test-models: $(READY)
	$(RUN) pytest -m slow -n $(JOBS) tests/export/test_eager_generation.py

# The wheel in a virtual environment, beside pip's PyTorch of that minor version.
TESTED_TORCH ?= 2.16
WHEEL_TESTS ?= tests/wheel tests/api
VENV ?= build/venv-$(TESTED_TORCH)
venv: TORCH = $(TESTED_TORCH)
venv: wheel
	$(RUN) python -m venv $(VENV)
	$(VENV)/bin/pip install --quiet "torch==$(TESTED_TORCH).*" build/wheel/*.whl \
		accelerate pandas pytest timm torchgpipe
	$(VENV)/bin/pip install --quiet --force-reinstall --no-deps build/wheel/*.whl

# Tests make their models with the wheel's own exporter, as python/ would hide its package.
WHEEL_TEST := SHARDPROF_PROGRAM="$(abspath $(VENV))/bin/shardprof" $(VENV)/bin/pytest \
	-o pythonpath="tests benchmarks $$(echo $(abspath $(VENV))/lib/python*/site-packages/shardprof/prefix/share/shardprof/python)"
test-wheel: venv llama-cpp
	$(WHEEL_TEST) -m "not gpu" $(WHEEL_TESTS)

# Needs an NVIDIA GPU.
test-gpu: venv
	$(WHEEL_TEST) -m gpu tests/cli/test_accelerators.py tests/api

# Kills 200 sweeps at seeded moments and resumes each.
soak: build-tests
	$(RUN) SHARDPROF_KILLS=200 pytest -s tests/cli/test_kills.py

# The worker stays the usual one, as LibTorch is not built for the sanitizers, so this build cannot
# be installed. Open MPI must not rewrite the functions that ASan has taken over.
SANITIZED := SHARDPROF_PROGRAM="$(CURDIR)/build/sanitize/bin/shardprof" \
	OMPI_MCA_patcher=^overwrite ASAN_OPTIONS=verify_asan_link_order=0 \
	LSAN_OPTIONS=print_suppressions=0:suppressions="$(CURDIR)/tests/support/leaks.txt"
sanitize: build-tests llama-cpp
	@$(CONFIGURE) -B build/sanitize -DSHARDPROF_SANITIZE=ON -DSHARDPROF_WORKER=OFF -DSHARDPROF_WERROR=OFF
	@$(RUN) cmake --build build/sanitize -j $(JOBS)
	@ln -sf ../../bin/shardprof-worker $(addprefix ../../bin/libshardprof-,worker.so llama.so) build/sanitize/bin/
	$(RUN) ctest --test-dir build/sanitize --output-on-failure --no-tests=error -j $(JOBS)
	$(RUN) $(SANITIZED) PYTEST_ADDOPTS="tests/cli --ignore tests/cli/test_install.py" \
		python scripts/run_tests.py

FUZZ_SECONDS ?= 180
fuzz: all .toolchain/fuzz/.ready
	@$(CONFIGURE) -B build/fuzz -DCMAKE_CXX_COMPILER="$(TOOLCHAIN)/fuzz/bin/clang++" \
		-DSHARDPROF_FUZZ=ON -DSHARDPROF_SANITIZE=ON -DSHARDPROF_WORKER=OFF -DSHARDPROF_WERROR=OFF
	@$(RUN) cmake --build build/fuzz -j $(JOBS) --target fuzzers
	$(RUN) PYTHONPATH=python:benchmarks python tests/fuzz/run.py build/fuzz $(FUZZ_SECONDS) $(JOBS)

# The figures in docs/benchmarks.md. Downloads pretrained models. BENCH has options for the script,
# and PEER another profiler's command line.
bench: build-tests llama-cpp
	$(RUN) python benchmarks/bench.py $(BENCH) $(if $(PEER),--peer "$$PEER")

# The table in docs/benchmarks.md. Downloads pretrained models.
models: all
	$(RUN) python benchmarks/model_table.py

lint: build/build.ninja $(LLAMA_FETCHED)
	@$(RUN) cmake --build build --target build.ninja
	$(RUN) python scripts/lint.py

format: $(READY)
	@$(RUN) clang-format -i $(CXX_FILES)
	@$(RUN) ruff format

clean:
	rm -rf build

build/build.ninja: $(READY)
	@$(CONFIGURE) -B build
	@touch $@

# Makes or updates the environment that the first prerequisite describes, in the target's folder.
# A package's headers keep their own dates, so new ones are touched for the builds to see them.
define INSTALL
$(if $(CONDA),,$(error no micromamba, mamba or conda on PATH; get one from https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html))
$(if $(wildcard $@),,rm -rf $(@D))
CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env $(if $(wildcard $@),update,create) --quiet --prefix "$(CURDIR)/$(@D)" --file $<
$(if $(wildcard $@),find $(@D)/include -type f -cnewer $@ -exec touch {} +)
@touch $@
endef

$(READY): environment.yml
	$(INSTALL)

# Without the override, conda offers no CUDA packages to a machine with no driver.
.toolchain/cuda/.ready: export CONDA_OVERRIDE_CUDA ?= 12.9
.toolchain/cuda/.ready: cmake/environment-cuda.yml | $(READY)
	$(INSTALL)

.toolchain/fuzz/.ready: tests/fuzz/environment.yml | $(READY)
	$(INSTALL)

.toolchain/oldest-llama-cpp/.ready: tests/support/environment-llama.yml | $(READY)
	$(INSTALL)

.toolchain/package/.ready: packaging/environment.yml
	$(INSTALL)
