# tests/README.md explains these targets. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
PREFIX ?= $(HOME)/.local
LINTERS := ruff==0.17.8 mypy==1.19.1

VENV := .venv/$(shell $(PYTHON) -c 'import platform; print(platform.python_version())')
LINT := .venv/lint
PYTEST := $(VENV)/bin/python -m pytest
# Three times the cores, as many tests spend their time waiting.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(3 * os.cpu_count())')
QUICK := structure compatibility notes context holds search chats resume reader_codex reader_claude
JOBS := tests/test_job*.py tests/test_failover.py tests/test_panes.py tests/test_calling_chat.py

.PHONY: test quick no-proc lint install live windows bench soak

test: $(VENV)/ready
	$(PYTEST) tests --workers $(WORKERS) --pin $(ARGS)

quick: $(VENV)/ready
	$(PYTEST) $(QUICK:%=tests/test_%.py) --workers $(WORKERS) --pin $(ARGS)

no-proc: $(VENV)/ready
	$(PYTEST) $(JOBS) --no-proc --workers $(WORKERS) --pin $(ARGS)

lint: $(LINT)/ready
	$(LINT)/bin/ruff format --config .ci/ruff.toml --check .
	$(LINT)/bin/ruff check --config .ci/ruff.toml .
	for platform in linux darwin win32; do \
		$(LINT)/bin/mypy --config-file .ci/mypy.ini --strict --platform $$platform acm.py || exit 1; \
	done

install:
	mkdir -p "$(PREFIX)/bin"
	install -m 755 acm.py "$(PREFIX)/bin/acm"

live: $(VENV)/ready
	cd tests && ../$(VENV)/bin/python -m rig install
	$(PYTEST) tests/live --workers 2 $(ARGS)

windows: $(VENV)/ready
	cd tests && ../$(VENV)/bin/python -c 'from support import wine; wine.install()'
	$(PYTEST) tests/windows --workers 2 $(ARGS)

bench: $(VENV)/ready
	cd tests && ../$(VENV)/bin/python -m bench $(ARGS)

soak: $(VENV)/ready
	$(PYTEST) tests/soak $(ARGS)

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check 'pytest>=8,<10'
	touch $@

$(LINT)/ready: Makefile
	$(PYTHON) -m venv $(LINT)
	$(LINT)/bin/python -m pip install --quiet --disable-pip-version-check $(LINTERS)
	touch $@
