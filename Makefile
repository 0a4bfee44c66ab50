# TENSORRT picks the library: rtx (TensorRT-RTX), standard, or none.
TENSORRT ?= rtx
# The pinned packages have wheels for these versions of Python alone.
SUITS := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))'
PYTHON ?= $(firstword $(foreach name,python3 python3.13 python3.12 python3.11,\
	$(shell $(name) $(SUITS) 2>/dev/null && echo $(name))) python3)
NOTEBOOKS ?= notebooks
COURSE = $(NOTEBOOKS)/..

EXTRAS_rtx := rtx,quantize,speech,serve,dev
EXTRAS_standard := standard,quantize,speech,serve,dev
EXTRAS_none := quantize,speech,serve,dev
ifeq ($(EXTRAS_$(TENSORRT)),)
$(error TENSORRT is "$(TENSORRT)": use rtx, standard or none)
endif

# The choice is remembered, so it has to be given only once.
INSTALLED := $(patsubst .venv/installed-%,%,$(wildcard .venv/installed-*))
ifeq ($(origin TENSORRT),file)
TENSORRT := $(or $(INSTALLED),rtx)
endif
READY := .venv/installed-$(TENSORRT)
# Two tests at once, unless they would share a GPU's memory.
WORKERS ?= $(if $(shell command -v nvidia-smi),0,2)
# Each gets its share of the cores, and its idle threads must not spin.
THREADS := $(shell echo $$(( ($$(getconf _NPROCESSORS_ONLN) - 1) / ($(WORKERS) ? $(WORKERS) : 1) + 1 )))
PYTEST := OMP_NUM_THREADS=$(THREADS) OMP_WAIT_POLICY=PASSIVE \
	.venv/bin/python -m pytest --nbmake -n $(WORKERS) --dist worksteal
QUICK := $(addprefix tests/,test_structure.py test_figures.py measure display export runtime models)
UV := .venv/bin/uv pip
export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

NEED_PYTHON = $(PYTHON) $(SUITS) || { echo "This needs Python 3.11, 3.12 or 3.13: install one, and run make again (or make PYTHON=/path/to/it)."; exit 1; }
SITE_EXTRA := -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["optional-dependencies"]["site"], sep="\n")'

.PHONY: lab test quick lint install onnxruntime-gpu site test-site

lab: $(READY)
	.venv/bin/jupyter lab --ServerApp.root_dir=$(COURSE) \
		--LabApp.default_url=/lab/tree/$(notdir $(abspath $(NOTEBOOKS)))/index.ipynb $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

quick: $(READY)
	$(PYTEST) $(QUICK) notebooks/02_mnist_by_hand.ipynb $(ARGS)

lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

install: $(READY)

# The variable quiets the theme's notice of its end of life: see docs/contributing.md.
site: .venv-site/installed
	NO_MKDOCS_2_WARNING=1 .venv-site/bin/mkdocs build --config-file website/mkdocs.yml
	@echo "To read it: python3 -m http.server --bind 127.0.0.1 --directory site"

test-site: site $(READY)
	.venv/bin/python -m pytest --noconftest website $(ARGS)

# ONNX Runtime's CPU and GPU builds install into one folder, so one has to replace the other.
onnxruntime-gpu: $(READY)
	$(UV) uninstall onnxruntime
	$(UV) install --reinstall-package onnxruntime-gpu -c constraints.txt onnxruntime-gpu

# The two Torch-TensorRT builds also share a folder: a change of library starts afresh.
# Where Python may not write bytecode itself, every process would compile PyTorch again.
$(READY): pyproject.toml constraints.txt
	@$(NEED_PYTHON)
	test -x .venv/bin/uv -a -z "$(filter-out $(TENSORRT),$(INSTALLED))" || \
		{ PATH="$${PATH#*:}" $(PYTHON) -m venv --clear .venv && .venv/bin/python -m pip install -q uv; }
	$(UV) install --compile-bytecode -c constraints.txt -e ".[$(EXTRAS_$(TENSORRT))]"
	.venv/bin/python -m compileall -q nbhelpers trtkit
	touch $@

# The site has an environment of its own, with no PyTorch in it.
.venv-site/installed: pyproject.toml constraints.txt
	@$(NEED_PYTHON)
	test -x .venv-site/bin/uv || \
		{ $(PYTHON) -m venv --clear .venv-site && .venv-site/bin/python -m pip install -q uv; }
	$(PYTHON) $(SITE_EXTRA) <pyproject.toml >.venv-site/requirements.txt
	.venv-site/bin/uv pip install -q --python .venv-site -c constraints.txt -r .venv-site/requirements.txt
	touch $@
