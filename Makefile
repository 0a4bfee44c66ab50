# TENSORRT picks the library: rtx (TensorRT-RTX), standard, or none.
TENSORRT ?= rtx
PYTHON ?= python3
NOTEBOOKS ?= notebooks

EXTRAS_rtx := rtx,speech,dev
EXTRAS_standard := standard,speech,dev
EXTRAS_none := speech,dev
ifeq ($(EXTRAS_$(TENSORRT)),)
$(error TENSORRT is "$(TENSORRT)": use rtx, standard or none)
endif

# The choice is remembered, so it has to be given only once.
INSTALLED := $(patsubst .venv/installed-%,%,$(wildcard .venv/installed-*))
ifeq ($(origin TENSORRT),file)
TENSORRT := $(or $(INSTALLED),rtx)
endif
READY := .venv/installed-$(TENSORRT)
UV := .venv/bin/uv pip
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: lab test lint install onnxruntime-gpu

lab: $(READY)
	.venv/bin/jupyter lab $(NOTEBOOKS) $(ARGS)

test: $(READY)
	.venv/bin/python -m pytest --nbmake $(ARGS)

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

install: $(READY)

# ONNX Runtime's CPU and GPU builds install into one folder, so one has to replace the other.
onnxruntime-gpu: $(READY)
	$(UV) uninstall onnxruntime
	$(UV) install --reinstall-package onnxruntime-gpu -c constraints.txt onnxruntime-gpu

# The two Torch-TensorRT builds also share a folder: a change of library starts afresh.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.12")'
	test -x .venv/bin/uv -a -z "$(filter-out $(TENSORRT),$(INSTALLED))" || \
		{ PATH="$${PATH#*:}" $(PYTHON) -m venv --clear .venv && .venv/bin/python -m pip install -q uv; }
	$(UV) install -c constraints.txt -e ".[$(EXTRAS_$(TENSORRT))]"
	touch $@
