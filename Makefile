PYTHON ?= python3
BIN := .venv/bin

# Two processes, unless there is exactly one GPU.
DEMO_PROCESSES = $(shell $(BIN)/python -c "import torch; print(1 if torch.cuda.device_count() == 1 else 2)")

.PHONY: install horovod demo test check gpu gpu-kit lint docs

install: .venv/installed

# Most modules are never imported, and compiling them all would take longer than unpacking them.
PIP := $(BIN)/python -m pip install --no-compile

# Just what the product needs. Made again by another Python, an environment would mix the two.
.venv/product: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# Also the extras, and all that the tests and the manual need.
.venv/installed: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable ".[dev]"
	touch $@ .venv/product

# Optional, and takes a few minutes to compile.
horovod: .venv/horovod

.venv/horovod: .venv/installed slurm/build_horovod.sh
	PYTHON=$(BIN)/python slurm/build_horovod.sh
	touch $@

# Shows the progress and the table, without the closing line of JSON that is meant for scripts.
demo: .venv/product
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node $(DEMO_PROCESSES) \
		-m training.main --config demo 2>&1 >/dev/null

# Most tests use one thread, and some only wait, so three files at once keep two cores busy.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadgroup --no-loadscope-reorder
test: install
	$(PYTEST) --numprocesses 3

# Lint, types, and the tests that start no process and load no published weights.
check: lint
	$(PYTEST) --numprocesses 2 --quick -rfE

# The GPU tests, a real run and the benchmarks, in ten minutes. With a kit it installs nothing, and
# uses the machine's own Python.
KIT := $(wildcard gpu-kit)
gpu: $(if $(KIT),,install)
	$(if $(KIT),$(PYTHON),$(BIN)/python) -m benchmarks.on_gpu $(GPU_FLAGS)

# What `make gpu` needs on a machine with no network.
gpu-kit:
	$(PYTHON) -m benchmarks.gpu_kit

# Writes the two generated pages, and the manual as a site in site/.
docs: install
	$(BIN)/python docs/write_flags.py >docs/flags.md
	$(BIN)/python docs/write_api.py >docs/api.md
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
