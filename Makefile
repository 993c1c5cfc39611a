PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-runtimes lint benchmarks

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -q -n 2

test-runtimes: .venv/installed
	$(BIN)/pytest -q tests/runtimes

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy export

benchmarks: .venv/installed
	$(BIN)/python benchmarks/fit_speed.py
	$(BIN)/python benchmarks/tflite_size.py
	$(BIN)/python benchmarks/tflite_latency.py
	$(BIN)/python benchmarks/quantization.py
	$(BIN)/python benchmarks/predict_memory.py

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
