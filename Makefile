PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo
BENCH := .venv-bench
OLDEST := .venv-oldest
DJANGO6 := .venv-django6
# Most tests wait on real processes, so this many suit even two cores.
JOBS ?= 4
# Python images set it, and each of those processes would then compile the whole source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test test-oldest demo check chaos

# A file stays in one pytest process, so that its module-scoped workers start once. Sorted by their
# number of tests, the slowest files would come last.
test: $(DEV)/installed
	$(DEV)/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

# The tests that take Celery's own schedules as their yardstick need 5.7, since older versions give other times.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile tests/worker tests/broker tests/compat $(ARGS)

demo: $(DEMO)/installed
	$(DEMO)/bin/python examples/demo.py

check: $(DEV)/installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports

chaos: $(DEV)/installed
	$(DEV)/bin/python -m tests.chaos $(ARGS)

# The peers get an environment of their own, since django-celery-beat pins an old cron-descriptor.
bench: $(BENCH)/installed
	$(BENCH)/bin/python -m benchmarks $(ARGS)

$(BENCH)/installed: EXTRAS := [bench]
$(DJANGO6)/installed: EXTRAS := [postgres]
$(DJANGO6)/installed: PINS := 'django>=6'
$(DEV)/installed $(OLDEST)/installed: EXTRAS := [dev]
$(OLDEST)/installed: PINS := celery==5.5.0 kombu==5.5.2
$(DEV)/installed $(OLDEST)/installed $(DEMO)/installed $(BENCH)/installed $(DJANGO6)/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable '.$(EXTRAS)' $(PINS)
	@touch $@
