PYTHON ?= python3
BIN := .venv/bin
BENCHMARKS := whole_scripts fit_speed predict_speed predict_memory scaling predictor_error refine_cost \
	tflite_size tflite_latency quantization integer_export mobilenet optimisation hamiltonian

.PHONY: demo test test-unit test-runtimes test-lowest test-installs lint docs benchmarks benchmark-peers scoreboard

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

test-unit: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-runtimes: .venv/installed
	$(BIN)/pytest -q tests/runtimes

test-lowest: .lowest/installed
	.lowest/bin/pytest -q -n 2 --dist worksteal

test-installs: .venv/installed
	$(BIN)/pytest -q -n 2 tests/installs

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy export

docs: .venv/installed
	$(BIN)/mkdocs build --strict

benchmarks: .venv/installed
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

scoreboard: .venv/scoreboard-installed
	$(BIN)/python -m benchmarks.scoreboard --again $(OPTIONS)

.venv/scoreboard-installed: .venv/installed
	$(BIN)/pip install -q -e ".[scoreboard]"
	touch $@

benchmark-peers: .venv/installed .peers/installed
	$(BIN)/python benchmarks/peers/train.py .peers/bin/python

# Bayesian-Torch's layers need only torch, not the packages that its examples declare.
.peers/installed: benchmarks/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q -r $<
	.peers/bin/pip install -q --no-deps bayesian-torch==0.5.0
	touch $@

.lowest/installed: pyproject.toml lowest.txt
	$(PYTHON) -m venv .lowest
	.lowest/bin/pip install -q -c lowest.txt -e ".[dev]"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
