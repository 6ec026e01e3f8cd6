# Each target sets up all that it needs. docs/contributing.md describes them.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build
CONSTRAINTS ?= constraints.txt
CUDA ?= AUTO
# Clang reuses the precompiled libtorch headers many times faster than GCC does.
COMPILER ?= $(shell command -v clang++ >/dev/null && echo clang++ || echo g++)
LLVM_VERSION ?= 22

BIN := $(VENV)/bin
BUILD_PACKAGES := ccache clang cmake g++ libgmock-dev libgtest-dev libxxhash-dev ninja-build \
  nlohmann-json3-dev python3-dev python3-venv
TEST_PACKAGES := iproute2
CLUSTER_PACKAGES := munge slurm-wlm
LINT_PACKAGES := clang-format clang-$(LLVM_VERSION) clang-tidy-$(LLVM_VERSION)
PROJECT := __import__("tomllib").load(open("pyproject.toml", "rb"))["project"]
# pip would compile every module on one core.
PIP := $(BIN)/pip install --quiet --no-compile --constraint $(CONSTRAINTS)
# Debian 12's pip has no -C.
SET := --config-settings
INSTALL = CXX=$(COMPILER) $(BIN)/pip install --no-build-isolation --no-deps --verbose --editable . \
  $(SET) 'build.targets=shardwright-rank;_C' $(SET) build.tool-args=-j$(shell nproc)
CTEST := ctest --test-dir $(BUILD) --parallel 2 --output-on-failure --timeout 600
# Sorted by their number of tests, the longest files would come last and leave a core idle.
PYTEST := $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder
ON_STAND_IN := SHARDWRIGHT_TEST_DEVICE=cuda STAND_IN_BUILD=$(BUILD) scripts/stand-in
NATIVE_FILES = $(shell git ls-files '*.cpp' '*.h' '*.cu' '*.cuh')

.PHONY: build demo recipe test test-slow stand-in test-stand-in lint format bench sanitize soak \
  fuzz test-clusters test-newest-torch check-install check-gpu carry

build: $(VENV)/.ready
	scripts/install-system-packages $(BUILD_PACKAGES)
	$(INSTALL) $(SET) build-dir=$(BUILD) \
	  $(SET) cmake.define.SHARDWRIGHT_TESTS=ON $(SET) cmake.define.SHARDWRIGHT_CUDA=$(CUDA)

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS)
	scripts/install-system-packages $(BUILD_PACKAGES)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'print(*$(PROJECT)["dependencies"], sep="\n")' > $(VENV)/runtime.txt
	$(PIP) --requirement $(VENV)/runtime.txt scikit-build-core
	touch $@

$(VENV)/.ready: $(VENV)/.runtime
	$(BIN)/python -c 'print(*$(PROJECT)["optional-dependencies"]["dev"], sep="\n")' > $(VENV)/dev.txt
	$(PIP) --requirement $(VENV)/dev.txt
	@# It asks for an older transformers than ours. The packages that its engines need are in `dev`.
	$(PIP) --no-deps verl
	-$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib
	touch $@

# Unless the tests' packages are there, it builds only what this machine runs.
demo: $(if $(wildcard $(VENV)/.ready),build,$(VENV)/.runtime)
	[ -f $(VENV)/.ready ] || CUDAARCHS=native $(INSTALL) $(SET) build-dir=$(BUILD)-demo \
	  $(SET) cmake.define.SHARDWRIGHT_CUDA=$(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(CUDA),OFF)
	$(BIN)/shardwright train --model HuggingFaceTB/SmolLM2-135M-Instruct \
	  --data examples/chat.jsonl --out runs/demo --nproc 2
	$(BIN)/python examples/ask.py runs/demo/final "Who are you?"

recipe: build
	$(BIN)/shardwright train --config examples/lora.yaml
	$(BIN)/python examples/ask.py runs/lora/final "Who are you?"

test: build
	scripts/install-system-packages $(TEST_PACKAGES)
	cmake --build $(BUILD) --parallel $(shell nproc)
	@# Where Python is told to write no bytecode, each process would compile the package again.
	$(BIN)/python -m compileall -q python
	$(CTEST)
	CXX=$(COMPILER) STAND_IN_BUILD=$(BUILD) $(PYTEST)
	if [ -d $(BUILD)/stand-in ]; then $(ON_STAND_IN) $(PYTEST) -m 'quick and not other_ranks'; fi

test-slow: build
	cmake --build $(BUILD) --parallel $(shell nproc)
	STAND_IN_BUILD=$(BUILD) $(PYTEST) -m slow

test-clusters: build
	scripts/install-system-packages $(TEST_PACKAGES) $(CLUSTER_PACKAGES)
	$(BIN)/pytest --quiet -m cluster tests/python/test_clusters.py

stand-in: $(VENV)/.ready
	$(MAKE) build CUDA=ON
	cmake --build $(BUILD) --parallel $(shell nproc) --target stand_in

test-stand-in: stand-in
	cmake --build $(BUILD) --parallel $(shell nproc)
	$(CTEST) --tests-regex on_stand_in
	$(BIN)/python scripts/check_sass.py $(BUILD)/libshardwright.so
	STAND_IN_BUILD=$(BUILD) $(PYTEST) -m '' tests/python/test_stand_in.py
	$(ON_STAND_IN) $(PYTEST) -m gpu

lint: build
	scripts/install-system-packages $(LINT_PACKAGES)
	$(BIN)/python scripts/check-layers
	clang-format --dry-run --Werror $(NATIVE_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python scripts/write_reference.py --check
	LLVM_VERSION=$(LLVM_VERSION) $(BIN)/python scripts/tidy.py $(BUILD)

format: build
	$(BIN)/python scripts/write_reference.py
	clang-format -i $(NATIVE_FILES)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: build
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/post_training.py
	$(BIN)/python benchmarks/muon.py
	$(BIN)/python benchmarks/corpus_memory.py
	$(BIN)/python benchmarks/logit_memory.py
	$(BIN)/python benchmarks/launcher.py
	$(BIN)/python benchmarks/host_time.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/plan.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/long_rows.py
	cmake --build $(BUILD) --target attention_balance && $(BUILD)/benchmarks/attention_balance
	cmake --build $(BUILD) --target guard_benchmark && $(BIN)/python benchmarks/guards.py $(BUILD)/benchmarks/guard_benchmark
	$(BIN)/python benchmarks/checkpoint.py --folder $(BUILD)

sanitize: $(VENV)/.ready
	scripts/install-system-packages libclang-rt-dev
	scripts/sanitize $(BIN)/python $(BUILD)-sanitize

soak: build
	$(BIN)/python scripts/soak.py

fuzz: build
	scripts/install-system-packages libclang-rt-dev
	tests/fuzz/run.sh $(BUILD)

# The other end of the supported range: everything as pinned, but the newest torch.
test-newest-torch: build-newest/constraints.txt
	$(MAKE) test VENV=.venv-newest BUILD=build-newest CONSTRAINTS=build-newest/constraints.txt

build-newest/constraints.txt: constraints.txt
	mkdir -p $(@D)
	grep -v '^torch==' $< > $@

check-install:
	scripts/install-system-packages $(BUILD_PACKAGES) git
	PYTHON=$(PYTHON) CXX=$(COMPILER) scripts/check-install

check-gpu: build
	$(BIN)/python scripts/check-gpu

# What a GPU machine with no network may lack.
carry: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target .carried/site \
	  --constraint $(CONSTRAINTS) peft pytest-timeout typer shellingham annotated-doc
	mkdir -p .carried/include
	cp -r /usr/include/xxhash.h /usr/include/nlohmann .carried/include/
	cp -r /usr/src/googletest .carried/
