PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
BIN := .venv/bin
# Compiling every installed file takes over a minute. Those that training imports are compiled once, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser demo lint quick test

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Tunewright needs Python 3.14 or later.")'
	$(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[all,dev]"
	$(BIN)/python -c 'import tunewright.workflows.training_job' >/dev/null 2>&1 || true
	touch $@

# For the web UI's tests, which are skipped without it, except in CI.
browser:
	@if command -v chromium >/dev/null; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq; \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null \
			|| echo "Chromium could not be installed."; \
	else echo "Put chromium on PATH to run the browser tests."; fi

demo: install
	$(BIN)/python examples/demo/run.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install
	$(BIN)/pytest -q -n 2 -m "not slow"

test: lint browser
	$(BIN)/pytest -q -n 2
