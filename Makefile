PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lowest lint faults bench

demo: .venv/.demo
	$(BIN)/comporta demo $(ARGS)

# The lowest versions have no wheels for a later Python.
ON_LOWEST_PYTHON := $(findstring Python 3.11.,$(shell $(PYTHON) --version))

# The tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE set, each would compile the source again.
# The tests wait for those processes for a third of their time, so three workers keep two cores busy.
test:
	@scripts/system-packages test
	@$(MAKE) --no-print-directory --jobs 2 lint $(if $(ON_LOWEST_PYTHON),lowest)
	@$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 3 --dist worksteal -q $(ARGS)

# A short suite on the lowest version that each dependency allows.
lowest: .venv-lowest/.installed
	@scripts/system-packages test
	.venv-lowest/bin/pytest -q -p no:cacheprovider @tests/lowest.txt

lint: .venv/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: .venv/.test
	@scripts/system-packages test
	$(BIN)/pytest tests/faults -m "" -v $(ARGS)
	$(BIN)/pytest tests/billing/test_simulation.py -m "" -n 2 -q
	$(BIN)/pytest -m slow --ignore tests/faults --ignore tests/billing/test_simulation.py -n 2 -q

bench: .venv/.bench .venv-peers/.installed .venv-litellm/.installed
	@scripts/system-packages bench
	@$(BIN)/python -m compileall -q src
	$(BIN)/python -m bench $(ARGS)

.venv/.created:
	@scripts/system-packages venv $(PYTHON)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q "pip>=25.1"
	@touch $@

.venv/.demo: pyproject.toml | .venv/.created
	$(BIN)/python -m pip install -q -e ".[all]"
	@touch $@

.venv/.test .venv/.bench: .venv/.%: .venv/.demo
	@scripts/system-packages compiler $(BIN)/python
	$(BIN)/python -m pip install -q --group $*
	@touch $@

.venv-lowest/.installed: pyproject.toml | .venv/.created
	$(PYTHON) -m venv --clear --without-pip .venv-lowest
	$(PYTHON) scripts/lowest-versions > .venv-lowest/constraints.txt
	$(BIN)/python -m pip --python .venv-lowest/bin/python install -q --no-compile \
		-c .venv-lowest/constraints.txt -e ".[all]" --group lowest
	@touch $@

.venv-peers/.installed .venv-litellm/.installed: .venv-%/.installed: pyproject.toml | .venv/.created
	$(PYTHON) -m venv --without-pip .venv-$*
	$(BIN)/python -m pip --python .venv-$*/bin/python install -q --group $*
	@touch $@
