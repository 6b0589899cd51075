PYTHON ?= python3
VENV ?= .venv
# The release that the tests and the published figures were run with. The package itself takes a range.
TORCH ?= torch==2.13.0
OLDEST ?= .venv-oldest
SWEEP ?= .venv-sweep
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)

# Tests start hundreds of interpreters, and each would compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

# Many tests wait for a while, so three workers keep two cores busy.
WORKERS ?= -n 3

BIN := $(VENV)/bin
AZURITE := $(VENV)/azurite/node_modules/.bin/azurite-blob
INSTALL := $(BIN)/python -m pip install --quiet
ADD_ONS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

.PHONY: demo test test-gpu test-slow test-storage test-nfs test-deepspeed test-torchtitan test-oldest test-package test-resume sweep soak fuzz lint docs dist

demo: $(VENV)/.core
	$(BIN)/python docs/examples/demo.py
	$(BIN)/python -m engines.bench --size 200MB --rounds 3 --peers torch.save,safetensors,dcp --no-memory

# A file stays on one worker, so that its fixtures are made once.
test: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(WORKERS) --dist loadfile --no-loadscope-reorder

# On a real GPU if there is one. The simulation needs g++.
test-gpu: $(VENV)/.dev
	$(BIN)/python -m tests.gpu -m pytest -q -n 2 tests/gpu

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q $(WORKERS) --dist worksteal -m "slow and not deepspeed"

# Needs npm, a C compiler, libfuse3 with its headers, and the right to use /dev/fuse. These tests mostly wait.
test-storage: $(VENV)/.dev $(AZURITE)
	AZURITE=$(abspath $(AZURITE)) $(BIN)/python -m pytest -q -n 4 -m storage tests/storage

# Boots a User Mode Linux guest from Debian's packages. It needs apt-get, but no root.
test-nfs: $(VENV)/.dev
	$(BIN)/python -m tests.nfs

# DeepSpeed compiles an extension on first use, which needs a C++ compiler.
test-deepspeed: $(VENV)/.dev
	$(INSTALL) --no-build-isolation "deepspeed>=0.20"
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q -m deepspeed

# In a folder of its own, since it pins many packages.
test-torchtitan: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target build/torchtitan -r tests/engines/hosts/torchtitan.txt
	PYTHONPATH=$(abspath build/torchtitan) $(BIN)/python -m pytest -q tests/engines/hosts/test_torchtitan.py

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -q -n 2 --dist loadfile -m "not deepspeed" $$(grep -v '^#' tests/oldest/selection.txt)

test-package: $(VENV)/.dev
	TORCH="$(TORCH)" $(BIN)/python -m pytest -q -m package

test-resume: $(VENV)/.dev
	$(BIN)/python -m tests.resume

# Needs FUSE, as test-storage does. SOAK="--kills 0:100 --hiccups 0 --corruptions 0 --losses 0 --flips 0" runs a part.
soak: $(VENV)/.dev
	$(BIN)/python -m tests.soak $(SOAK)

sweep: $(SWEEP)/.ready
	$(SWEEP)/bin/python -m tests.sweep $(ONLY)

fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	rm -rf build/pages && mkdir -p build/pages
	cp --parents -r README.md LICENSE docs $(addsuffix /README.md,$(ADD_ONS)) build/pages
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build --strict

dist: $(VENV)/.dev
	for project in . $(ADD_ONS); do $(BIN)/python -m build --no-isolation --outdir dist $$project || exit; done

$(VENV)/.core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "$(TORCH)"
	$(INSTALL) "$(TORCH)" -e ".[bench]"
	touch $@

$(VENV)/.dev: $(VENV)/.core $(addsuffix /pyproject.toml,$(ADD_ONS))
	$(INSTALL) "$(TORCH)" -e ".[dev]" $(addprefix -e ,$(ADD_ONS))
	touch $@

$(AZURITE): | $(VENV)/.core
	mkdir -p $(VENV)/azurite
	cd $(VENV)/azurite && echo '{}' >package.json && npm install --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0

# PyPI's torch for Linux brings gigabytes of CUDA, and the simulated GPU needs a CPU build, which conda-forge has.
$(OLDEST)/.ready: pyproject.toml $(addsuffix /pyproject.toml,$(ADD_ONS))
	$(if $(CONDA),,$(error make test-oldest takes torch from conda-forge. Install micromamba, mamba or conda, or give its path in CONDA=))
	torch=$$($(PYTHON) tests/oldest/bounds.py torch) && $(CONDA) create --yes --quiet --prefix $(abspath $(OLDEST)) \
		--override-channels --channel conda-forge python=3.12 pip "pytorch-cpu$${torch#torch}"
	pins=$$($(PYTHON) tests/oldest/bounds.py) && $(OLDEST)/bin/python -m pip install --quiet $$pins \
		hatchling hypothesis jsonschema "moto[server]" omegaconf pytest-timeout pytest-xdist -e . $(addprefix -e ,$(ADD_ONS))
	touch $@

# timm imports torchvision, which has to be built for the very torch beside it.
$(SWEEP)/.ready: pyproject.toml
	$(if $(CONDA),,$(error make sweep takes torch from conda-forge. Install micromamba, mamba or conda, or give its path in CONDA=))
	test -x $(SWEEP)/bin/python || $(CONDA) create --yes --quiet --prefix $(abspath $(SWEEP)) \
		--override-channels --channel conda-forge python=3.12 pip pytorch-cpu "torchvision=*=cpu*"
	$(SWEEP)/bin/python -m pip install --quiet scipy timm "transformers>=5.27" -e .
	touch $@
