CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PYTEST := OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: lab test test-fast lint docs gpu env browser opengl

lab: env
	"$(BIN)/jupyter" lab --ip=localhost $(LAB_FLAGS) notebooks/01_start.ipynb

test: env browser opengl
	$(PYTEST) $(TEST_FLAGS)

# Without browsers, notebooks, other processes or long training.
test-fast: env
	$(PYTEST) -m "not slow" $(TEST_FLAGS)

lint: env
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: env
	"$(BIN)/python" docs/generate.py

# Needs CUDA, and ends in one table. With the `bench` extra, it also times SheepRL.
gpu: env
	"$(BIN)/python" benchmarks/gpu.py $(GPU_FLAGS)

env: .venv/.ready

# An existing .venv is updated in place, so packages that you added to it stay.
.venv/.ready: environment.yml pyproject.toml
	if [ -e $@ ]; then .venv/bin/python -m pip install --editable ".[dev]"; \
	elif [ -n "$(CONDA)" ]; then "$(CONDA)" env create --yes --prefix "$(CURDIR)/.venv" --file environment.yml; \
	else $(PYTHON) -m venv .venv && .venv/bin/python -m pip install --editable ".[dev]"; fi
	touch $@

# The browser tests use $CHROMIUM, else a Chromium on PATH, else Playwright's own.
browser: env
	@[ -n "$$CHROMIUM" ] || command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && [ -e /etc/debian_version ] && apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium fonts-dejavu-core; } \
	|| "$(BIN)/playwright" install chromium

# The tests of MuJoCo's pictures draw with Mesa, which needs no GPU or display. They skip where it is missing.
opengl:
	@[ "$$(id -u)" != 0 ] || [ ! -e /etc/debian_version ] || dpkg -s libegl1 libgl1-mesa-dri libosmesa6 >/dev/null 2>&1 \
	|| { apt-get update -qq && apt-get install -qq -y --no-install-recommends libegl1 libgl1-mesa-dri libosmesa6; }
