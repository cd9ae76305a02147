# Each target makes its own virtual environment, and needs only python3 (3.11 or newer).
# ARGS go to the program: make demo ARGS="--steps 50", make test ARGS="tests/conformance -k fp8".

PYTHON ?= python3
TEST_VENV ?= .venv-test
TEST_GROUPS ?= test test-torch

# On a machine with an NVIDIA GPU, the extra that its driver can run. Below 575.51, jaxnorm warns and runs no kernel.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/^\([0-9]*\)\..*/\1/p')
EXTRA := $(if $(DRIVER),[cuda$(shell [ $(DRIVER) -ge 580 ] && echo 13 || echo 12)])
# A GPU gets a model that is large enough to keep it busy.
DEMO_SIZE := $(if $(DRIVER),--width 1024 --layers 4 --batch 64 --length 256)

# Packages are installed without bytecode, which Python then writes for the few modules it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/train_lm.py $(DEMO_SIZE) $(ARGS)

test: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(TEST_VENV)/installed
	$(TEST_VENV)/bin/ruff check
	$(TEST_VENV)/bin/ruff format --check
	$(TEST_VENV)/bin/mypy

clean:
	rm -rf .venv-* dist

.venv-demo/installed: WANTED = demo
$(TEST_VENV)/installed: WANTED = $(TEST_GROUPS) lint

%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxnorm needs Python 3.11 or newer; name one with PYTHON=")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'pip>=25.1'
	$*/bin/python -m pip install --quiet --no-compile --editable '.$(EXTRA)' $(WANTED:%=--group %) $(PINS)
	touch $@

# XLA's GPU compiler, for the tests that partition a program for GPUs on a machine with none. Linux only.
# The plugin is sometimes published later than jaxlib, and the one before serves until then.
%/gpu-compiler: %/installed
	rm -rf $@
	version=$$($*/bin/python -c 'import jaxlib.version as v; print(v.__version__)') && \
	$*/bin/python -m pip install --quiet --no-deps --no-compile --target $@ \
		"jax-cuda13-plugin<=$$version" "jax-cuda13-pjrt<=$$version" 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*'
