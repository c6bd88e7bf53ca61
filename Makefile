PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Two test workers with one thread each are quicker than one with two. The tests start many
# processes, so PyTorch's bytecode must be kept.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2

.PHONY: demo test test-long lint

demo: $(INSTALLED)
	$(BIN)/npucc run resnet18

test: $(INSTALLED)
	$(PYTEST)

test-long: $(INSTALLED)
	$(PYTEST) -m long

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

# A working environment is kept; pip only adds what pyproject.toml has gained.
$(INSTALLED): pyproject.toml .ci/constraints.txt
	@$(BIN)/python -m pip --version >/dev/null 2>&1 || { \
		$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("npucc needs Python 3.11 or later. Name one: make PYTHON=python3.11")' \
		&& echo "Creating .venv" && $(PYTHON) -m venv --clear .venv; }
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile \
		--constraint .ci/constraints.txt --editable '.[dev]'
	@touch $@
