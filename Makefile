PYTHON ?= python$(shell cat .python-version)
VENV := .venv
JOBS ?= 2
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: repro test lint pytest benchmark gpu-check results

# DVC runs one stage at a time, and small networks gain little from a second thread. So the quick
# profile's groups of stages, longest first, run in parallel. The last command runs all the rest.
repro: $(VENV)/installed
	$(VENV)/bin/dvc repro plans
	echo nin unet steerable kumar | OMP_NUM_THREADS=1 xargs -n 1 -P $(JOBS) $(VENV)/bin/dvc --wait-for-lock repro -s
	$(VENV)/bin/dvc repro

# mypy uses one core, so it runs beside the tests.
test: $(VENV)/installed
	$(MAKE) -j2 lint pytest

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

pytest: $(VENV)/installed
	$(VENV)/bin/pytest -q -n 2 --dist worksteal

results: $(VENV)/installed
	$(VENV)/bin/python results/generate.py

benchmark: $(VENV)/installed
	$(VENV)/bin/pip install -q -c constraints.txt -e ".[benchmarks]"
	$(VENV)/bin/python -m benchmarks

# On a machine with CUDA, the tests and benchmarks use it. This needs no network and no .venv.
gpu-check:
	mkdir -p reports
	{ python -m pytest -q -n 4 -rfE; python -m benchmarks; } 2>&1 | tee reports/gpu-check.log

$(VENV)/installed: pyproject.toml constraints.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
