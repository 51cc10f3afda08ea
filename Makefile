PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)
PYTHON_VERSION ?= $(shell $(BIN)/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
RELEASES ?= 2.6 2.7 2.8 2.9 2.10 2.11 2.12 2.13 2.14 2.15 2.16

.PHONY: demo test test-all test-oldest test-torch test-slurm test-ray test-pods test-release
.PHONY: gpu-check gpu-wheels lint benchmarks score docs dashboards screenshot

demo: .venv/installed
	$(BIN)/distobs demo $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadgroup $(ARGS)

# These tests wait for about half of their time, so three workers keep two cores busy.
test-all: .venv/installed-dev
	tests/get_servers.sh
	$(BIN)/pytest -m slow --numprocesses 3 --dist loadgroup $(ARGS)

test-oldest: .venv/installed-dev
	tests/release/run.sh --lowest 2.6

test-torch: .venv/installed-dev
	tests/release/run.sh $(RELEASES)

test-slurm: .venv/installed-dev
	TEST_SLURM_ALL=1 $(BIN)/pytest tests/slurm $(ARGS)

test-ray: .venv/installed-dev
	TEST_RAY=1 $(BIN)/pytest tests/service/ray $(ARGS)

test-pods: .venv/installed-dev
	tests/pods/run.sh $(ARGS)

test-release: test-torch test-slurm test-ray test-pods

# It installs nothing into PYTHON, which must have torch, and needs no network.
gpu-check:
	PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m gpu_check $(ARGS)

gpu-wheels: .venv/installed-dev
	$(BIN)/python tests/gpu_check/wheels.py $(PYTHON_VERSION) $(PROCESSOR)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

benchmarks: .venv/installed-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

score: .venv/installed-dev
	$(BIN)/python tests/faults/score.py $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python tests/support/docs/reference.py

dashboards: .venv/installed-dev
	$(BIN)/python dashboards/generate.py

screenshot: .venv/installed-dev
	cd tests && $(BIN)/python -m support.docs.screenshot

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
