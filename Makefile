PYTHON ?= python3
JOBS ?= 4
PYTEST_ARGS ?=
CHAOS_ARGS ?=

BIN := .venv/bin
# The parts of the suite that say the most for their time. The others need servers, or start many processes.
QUICK := tests/rules tests/simulation tests/core tests/typing tests/cli/test_sweep.py tests/functions/test_tasks.py \
	tests/staging/test_files.py tests/release/test_interface.py tests/release/test_names.py
# The suite's servers and programs that are not installed on the machine itself.
TOOLS := $(addprefix .tools/,compose gridengine images mpich openmpi python)

.PHONY: demo test quick lint chaos bench mongod compiled tools $(TOOLS)

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: mongod compiled
	$(BIN)/python -m pytest -n $(JOBS) --dist loadgroup $(PYTEST_ARGS)

quick: lint compiled
	$(BIN)/python -m pytest -n $(JOBS) -m 'not server' $(QUICK) $(PYTEST_ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy

chaos: mongod compiled
	$(BIN)/python -m tests.chaos $(CHAOS_ARGS)

bench: mongod compiled
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.integrations

# As an installation would. Where Python is told to write no bytecode, each new process would compile it all again.
compiled: .venv/.installed-test
	@$(BIN)/python -m compileall -q pilot agent schedulers

# Fetches one into the user's cache folder, unless one is on PATH.
mongod: .venv/.installed-test
	$(BIN)/python -m pilot.managed_db.fetch

tools: $(TOOLS)
$(TOOLS): %: %/.complete

.tools/compose/.complete: PACKAGE := docker-compose
.tools/mpich/.complete: PACKAGE := mpich >=4.3
.tools/openmpi/.complete: PACKAGE := openmpi 5.*
.tools/python/.complete: PACKAGE := python 3.13.*
.tools/%/.complete: | .venv/.installed-test
	rm -rf $(@D)
	$(BIN)/python -m pilot.managed_db.fetch '$(PACKAGE)' "$$(realpath -m $(@D))"

# Debian's packages are only unpacked, since their set-up would add a mail server and a cluster to the machine.
.tools/gridengine/.complete:
	rm -rf $(@D) && mkdir -p $(@D)
	cd $(@D) && apt-get -qq -o Acquire::Retries=3 -o APT::Sandbox::User=root download $(addprefix gridengine-,client common exec master)
	cd $(@D) && for package in *.deb; do dpkg -x "$$package" . && rm "$$package" || exit; done
	@touch $@

# Apptainer, and images that are made of this machine's files. It needs Debian's busybox-static.
.tools/images/.complete: tests/servers/apptainer.py | .venv/.installed-test
	$(BIN)/python -m tests.servers.apptainer

# pip is the last thing that venv makes, so an interrupted set-up starts again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Pilot needs Python 3.11 or newer. Name one: make PYTHON=python3.11' >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# mpi4py is not in the extra: where it has no wheel, it would need an MPI to build against.
.venv/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	if command -v mpiexec >/dev/null; then $(BIN)/python -m pip install --quiet mpi4py; fi
	@touch $@ .venv/.installed
