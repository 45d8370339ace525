PYTHON ?= python3
BIN := .venv/bin
COMPILED ?= .venv-compiled

.PHONY: demo test lint test-gpu test-compiled

demo: .venv/installed
	$(BIN)/mmpolyp demo --out demo

test: lint
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-gpu: .venv/installed-for-tests
	$(BIN)/python benchmarks/gpu.py

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/installed: requirements.txt setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint requirements.txt -e .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(BIN)/pip install -r requirements.txt
	touch $@

# The plugin beside a compiled mmcv 2.1.0, whose ops are the reference for ours. Needs micromamba.
test-compiled: $(COMPILED)/installed
	$(COMPILED)/bin/pip install --no-deps -e .
	$(COMPILED)/bin/python -m pytest tests/plugin

$(COMPILED)/installed:
	micromamba create -y -p $(abspath $(COMPILED)) -c conda-forge mmcv=2.1.0 torchvision pip
	$(COMPILED)/bin/pip install 'opencv-python-headless<4.11' 'numpy<2' mmdet mmpretrain \
		timm av disjoint-set msgspec psutil safetensors pytest hypothesis
	touch $@
