PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench models peers gpu reliability cross-tools test-tools zig-libraries

demo: $(VENV)/.with-tvmpack
	$(BIN)/tvmpack build configs/demo.yaml
	$(BIN)/tvmpack verify configs/demo.yaml
	$(BIN)/tvmpack bench configs/dist/demo/native --seconds 0.3

# The tests start Python a thousand times, perhaps where it may not keep its own bytecode.
test: test-tools
	$(BIN)/python -m compileall -q tvmpack
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n auto --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-tools: $(VENV)/.with-torch $(BIN)/actionlint cross-tools

# The tests would make these themselves, but the installs leave a core idle.
zig-libraries: $(VENV)/.with-zig
	$(BIN)/python tests/warm_zig.py

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: $(VENV)/.with-torch
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/run.py

models: $(VENV)/.with-torch
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/real_models.py $(MODELS)

# PEERS="resnet50 --rows untuned --budget 2m" measures a part, and keeps the rest from before.
peers: $(VENV)/.with-torch
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/peers.py $(PEERS)

# Each script in reliability/ is a part: PARTS="soak faults" runs those, and OPTIONS go to each.
PARTS ?= $(basename $(notdir $(shell grep -l __main__ reliability/*.py)))
reliability: $(VENV)/.installed cross-tools
	$(if $(filter fuzz_python,$(PARTS)),$(BIN)/pip install --quiet -e '.[fuzz]')
	set -e; for part in $(PARTS); do echo "== $$part"; \
	    PYTHONPATH=tests:tests/cuda $(BIN)/python reliability/$$part.py $(OPTIONS); done

# Without a GPU the tests that need one would skip, so that is an error here. PyPI's PyTorch for
# Linux is a CUDA build, and brings cuBLAS and cuDNN.
gpu: $(VENV)/.with-torch
	$(BIN)/pip install --quiet -e '.[bench]'
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit( \
	    "PyTorch finds no GPU. Check nvidia-smi, and that $(VENV) has a CUDA build of PyTorch.")'
	$(BIN)/pytest tests/cuda tests/drivers tests/opencl $(PYTEST_ARGS)
	$(BIN)/python benchmarks/gpu.py
	$(BIN)/python benchmarks/gpu_tuned.py
	$(BIN)/python benchmarks/opencl.py
	$(BIN)/python benchmarks/export.py cuda cuda-graph opencl

$(VENV)/.with-zig: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PIP_ARGS) $$(grep -o 'ziglang==[0-9.a-z]*' pyproject.toml)
	touch $@

$(VENV)/.with-tvmpack: $(VENV)/.with-zig
	$(BIN)/pip install --quiet $(PIP_ARGS) -e .
	touch $@

$(VENV)/.installed: $(VENV)/.with-zig
	$(BIN)/pip install --quiet $(PIP_ARGS) -e '.[dev]'
	touch $@

$(VENV)/.with-torch: $(VENV)/.installed
	$(BIN)/pip install --quiet $(PIP_ARGS) torch==2.13.0
	touch $@

# Debian does not package it.
$(BIN)/actionlint: | $(VENV)/.installed
	@command -v actionlint >/dev/null || { \
	    micromamba create --yes --quiet --no-deps -p $(abspath $(VENV))/conda -c conda-forge actionlint && \
	    ln -sf ../conda/bin/actionlint $@; \
	} || echo "Install actionlint or micromamba, or the test that needs it will skip, or fail in CI"

# The tests cross-compile with Debian's compilers, and run the results under qemu-user and Wine.
# One example offloads to OpenBLAS, and OpenCL runs on PoCL. Bundles are used from build systems,
# and shown in a browser.
CROSS := aarch64-linux-gnu arm-linux-gnueabihf riscv64-linux-gnu
PROGRAMS := qemu-aarch64 clang ld.lld wine cmake ninja pkg-config jq chromium $(CROSS:%=%-gcc)
PACKAGES := cmake ninja-build pkg-config jq chromium \
    qemu-user clang lld wine wine64 $(CROSS:%=gcc-%) \
    libc6-dev-arm64-cross libc6-dev-armhf-cross libc6-dev-riscv64-cross libopenblas-dev \
    pocl-opencl-icd ocl-icd-opencl-dev libclang-rt-dev

cross-tools:
	@( for program in $(PROGRAMS); do command -v $$program >/dev/null || exit 1; done; \
	    for triple in $(CROSS); do [ -f /usr/$$triple/include/stdio.h ] || exit 1; done; \
	    ls /usr/lib/*/libopenblas.so /usr/lib/*/libOpenCL.so /etc/OpenCL/vendors/pocl.icd \
	        $$(clang -print-resource-dir)/lib/*/libclang_rt.fuzzer*.a \
	        >/dev/null 2>&1 ) || { \
	    sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	    $$sudo apt-get update -qq && \
	    $$sudo apt-get install -y -qq --no-install-recommends $(PACKAGES); \
	} || echo "Some tools could not be installed, so the tests that need them will skip, or fail in CI"
