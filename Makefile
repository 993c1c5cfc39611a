PYTHON ?= python3
BIN := .venv/bin
# The parts of each benchmark that need no outside data.
RIGHT := likelihoods posterior optimisation sampling
FAST := script epochs estimator loop predict tflite explain mobilenet growth
SMALL := defaults methods quantisation

.PHONY: demo test test-unit test-runtimes test-lowest test-installs lint docs benchmarks benchmark-peers scoreboard headlines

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
	for part in $(RIGHT); do $(BIN)/python -m benchmarks.right $$part || exit; done
	for part in $(FAST); do $(BIN)/python -m benchmarks.fast $$part || exit; done
	for part in $(SMALL); do $(BIN)/python -m benchmarks.small $$part || exit; done

headlines:
	$(PYTHON) -m benchmarks.headlines

scoreboard: .venv/scoreboard-installed
	$(BIN)/python -m benchmarks.scoreboard --again $(OPTIONS)

.venv/scoreboard-installed: .venv/installed
	$(BIN)/pip install -q -e ".[scoreboard]"
	touch $@

benchmark-peers: .venv/installed .peers/installed
	$(BIN)/python -m benchmarks.fast step --peers-python .peers/bin/python

# Bayesian-Torch's layers need only torch, not the packages that its examples declare.
.peers/installed: benchmarks/peers.txt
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
