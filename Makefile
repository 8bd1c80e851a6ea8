# PYTHON only installs uv. uv then finds or downloads the interpreter that .python-version names.
PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin
EXTRAS := train,cpu,openvino,serve,demo
# Without cached bytecode, every command compiles its imports again. Unlike pip, uv leaves the caching to Python.
INSTALL := $(UV) pip install --quiet --python .venv $(if $(PYTHONDONTWRITEBYTECODE),--compile-bytecode)
# The files start in collection order, so the slow end-to-end and integration tests do not come last.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
export DATA BUNDLE

.PHONY: install demo test test-quick gpu-test lint
.SILENT:

install: .venv/installed

# This runs outside the checkout, where a pyenv shim would fail if it lacked the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet --quiet --disable-pip-version-check uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --no-project --python "$$(cat .python-version)" .venv
	touch $@

.venv/installed: pyproject.toml .venv/created | $(UV)
	echo "Installing cil and its dependencies into .venv. The first time, this downloads about 3 GB." >&2
	$(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@

.venv/installed-dev: .venv/installed | $(UV)
	$(INSTALL) --editable ".[$(EXTRAS),heic,ann,dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py $${DATA:+"$$DATA"}

test: .venv/installed-dev
	$(PYTEST)

test-quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

# This installs nothing, so that it needs no network. The link makes this checkout importable as `cil`.
gpu-test:
	directory=$$(mktemp -d) && trap 'rm -r "$$directory"' EXIT && ln -s "$(CURDIR)" "$$directory/cil" && \
	PYTHONPATH="$$directory:$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) -m gpu_checks $${BUNDLE:+"$$BUNDLE"}

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
