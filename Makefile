PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench emulator

demo: $(VENV)/.installed
	$(BIN)/tvmpack build configs/demo.yaml
	$(BIN)/tvmpack verify configs/demo.yaml
	$(BIN)/tvmpack bench configs/dist/demo/native --seconds 0.3

test: $(VENV)/.with-torch emulator
	$(BIN)/pytest -n auto --dist loadfile $(PYTEST_ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.with-torch
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/run.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -e '.[dev]'
	touch $@

$(VENV)/.with-torch: $(VENV)/.installed
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

# The tests run libraries for other CPUs under qemu-user.
emulator:
	@{ command -v qemu-aarch64 >/dev/null && [ -d /usr/aarch64-linux-gnu/lib ]; } || { \
	    sudo=$$([ "$$(id -u)" = 0 ] || echo sudo); \
	    $$sudo apt-get update -qq && $$sudo apt-get install -y -qq qemu-user libc6-arm64-cross; \
	} || echo "qemu-user could not be installed, so the tests that need it will skip, or fail in CI"
