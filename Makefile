# `make run` and `make test` set up .venv on first use.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# Which PyTorch to install. PyPI's Linux wheel is the CUDA build, of several gigabytes, so only NVIDIA machines get it.
FLAVOUR ?= $(shell if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then echo default; \
	elif [ -e /dev/kfd ]; then echo rocm7.2; else echo cpu; fi)
TORCH := torch==2.13.0$(if $(filter default,$(FLAVOUR)),,+$(FLAVOUR))

.PHONY: run test test-writers lint

run: .venv/.installed
	$(BIN)/onepass demo

test: .venv/.tested
	$(BIN)/python -m pytest -q -n auto $(ARGS)

test-writers: .venv/writers/.installed
	$(BIN)/python -m pytest -q --writers tests/test_writers.py $(ARGS)

lint: .venv/.tested
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	@echo "Installing $(TORCH) and onepass into .venv"
	$(PIP) '$(TORCH)' 2>/dev/null || \
		$(PIP) '$(TORCH)' $(if $(filter default,$(FLAVOUR)),,--index-url https://download.pytorch.org/whl/$(FLAVOUR))
	$(PIP) -e '.[models]'
	touch $@

# PyTorch's CPU build brings no Triton. The tests then use the oldest supported one, to interpret and compile kernels.
# timm comes without torchvision, whose wheel on PyPI loads only beside the CUDA build, and which the tests do not need.
.venv/.tested: .venv/.installed
	$(PIP) -e '.[test]' $(if $(filter cpu,$(FLAVOUR)),'triton==3.6.*')
	$(PIP) --no-deps timm
	touch $@

.venv/writers/.installed: tests/writers/requirements.txt | .venv/.tested
	$(PIP) --no-deps --upgrade --target .venv/writers -r $<
	touch $@
