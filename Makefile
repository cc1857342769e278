# Creates the toolchain, builds with CMake and runs things. No environment needs to be activated.
TOOLCHAIN := $(CURDIR)/.toolchain
READY := .toolchain/.ready
JOBS ?= $(shell nproc)
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
RUN := env -u PYTHONPATH -u PYTHONHOME PYTHONNOUSERSITE=1 PATH="$(TOOLCHAIN)/bin:$$PATH"
CONFIGURE := $(RUN) cmake -G Ninja -S . --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DCMAKE_PREFIX_PATH="$(TOOLCHAIN)" -DCMAKE_CXX_COMPILER="$(TOOLCHAIN)/bin/c++" \
	-DSHARDPROF_PYTHON="$(TOOLCHAIN)/bin/python" -DSHARDPROF_WERROR=ON -DSHARDPROF_TESTS=ON
CXX_FILES = $(shell find common orchestrator worker tests -name '*.cpp' -o -name '*.hpp')

.PHONY: all build-tests demo test test-hub models lint format clean

all: build/build.ninja
	@$(RUN) cmake --build build -j $(JOBS) --target shardprof

build-tests: build/build.ninja
	@$(RUN) cmake --build build -j $(JOBS)

demo: all
	@rm -f build/demo.yml
	build/bin/shardprof profile -m facebook/deit-tiny-distilled-patch16-224 --random-weights \
		-o build/demo.yml

test: build-tests
	$(RUN) ctest --test-dir build --output-on-failure --no-tests=error --progress
	$(RUN) pytest -m "not hub"

# Downloads pretrained models from huggingface.co.
test-hub: build-tests
	$(RUN) pytest -m hub

# The table in docs/method.md. Downloads pretrained models.
models: all
	$(RUN) python benchmarks/model_table.py

# clang-tidy cannot read GCC's precompiled header, so it has a build folder without one.
lint: $(READY)
	@$(RUN) clang-format --dry-run --Werror $(CXX_FILES)
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	@$(CONFIGURE) -B build/lint -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON -DSHARDPROF_TIDY=ON
	$(RUN) cmake --build build/lint -j $(JOBS) --target tidy -- -k 0

format: $(READY)
	@$(RUN) clang-format -i $(CXX_FILES)
	@$(RUN) ruff format

clean:
	rm -rf build

build/build.ninja: $(READY)
	@$(CONFIGURE) -B build
	@touch $@

$(READY): environment.yml
	$(if $(CONDA),,$(error no micromamba, mamba or conda on PATH; get one from https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html))
	rm -rf .toolchain build
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env create --quiet --prefix "$(TOOLCHAIN)" --file environment.yml
	@touch $@
