# make train       install, then run the quick start (ARGS="seed=1 ..." passes settings on)
# make test        install, then run the tests (ARGS goes to pytest)
# make lint        ruff, mypy and the import rules
# make smax        add JaxMARL's SMAX
# make pettingzoo  add PettingZoo and its particle environments
# make wandb       add the client of Weights & Biases
# make aws         add what `ray up` needs for AWS
# make grf         add Google Research Football, whose engine is built once (APT=yes installs its system packages)
# make starcraft   add the SMAC and SMACv2 clients and, with Blizzard's licence accepted, the game and the maps
# make gpu         the learner's tests and timings, with the torch that PYTHON has and no install (see docs/performance.md)
# make docs        write docs/keys.md from the code
# make protos      generate the code for protos/*.proto again
#
# TORCH_BACKEND=cpu installs torch without CUDA, and TORCH_BACKEND=cu126 the build for an older NVIDIA driver or GPU.
# PYTHON=PATH selects the interpreter. By default uv finds or downloads the version in .python-version.

PYTHON_VERSION := $(file < .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
LOCAL_UV := build/uv/bin/uv
UV := $(or $(shell command -v uv),$(LOCAL_UV))
INSTALL = $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt \
	$(addprefix --torch-backend=,$(TORCH_BACKEND))

.PHONY: train test lint install smax pettingzoo wandb aws grf starcraft gpu gpu-wheels protos docs
.PRECIOUS: $(VENV)/extra-% $(VENV)/torch-%

train: install
	$(BIN)/qfleet train $(ARGS)

test: $(VENV)/extra-test
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

smax pettingzoo wandb aws: %: $(VENV)/extra-%
	@true

grf: $(VENV)/extra-grf
	scripts/build_grf.sh $(if $(filter yes,$(APT)),--apt) $(VENV)

starcraft: install
	$(BIN)/python scripts/install_starcraft.py

gpu: PYTHON = python3
gpu: export PYTHONPATH := $(CURDIR)/build/site:$(CURDIR)
gpu:
	$(if $(wildcard .whl/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/site .whl/*.whl)
	$(PYTHON) -m benchmarks.learner --device $(or $(DEVICE),cuda) aeqmix qmix 20v23 football
	$(PYTHON) -m benchmarks.learner --device $(or $(DEVICE),cuda) --queued 10 aeqmix
	$(PYTHON) -m pytest tests/learner --ignore tests/learner/training --ignore tests/learner/test_components.py

gpu-wheels: $(BIN)/pip
	$(BIN)/pip download --quiet --constraint constraints.txt --dest .whl --only-binary :all: --platform manylinux2014_x86_64 \
		--python-version $(or $(FOR_PYTHON),3.12) pydantic protobuf safetensors

docs: install
	$(BIN)/python scripts/write_keys.py > docs/keys.md

protos: $(VENV)/extra-test
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I. --python_out=. --mypy_out=. qfleet/protos/*.proto
	$(BIN)/python -m grpc_tools.protoc -I. --grpc_python_out=. qfleet/protos/replay.proto

# Any Python can install uv. It runs outside the checkout, where pyenv would demand the version in .python-version.
$(LOCAL_UV):
	python="$$(command -v "$(or $(abspath $(wildcard $(BIN)/python)),$(PYTHON),python3)")" && \
		(cd / && "$$python" -m venv "$(CURDIR)/build/uv") && build/uv/bin/pip install --quiet --constraint constraints.txt uv || \
		{ echo "Could not install uv. Install it with your package manager, or install python3-venv." >&2; exit 1; }

$(BIN)/pip: | $(UV)
	$(UV) venv --quiet --seed --allow-existing --python $(or $(PYTHON),$(PYTHON_VERSION)) $(VENV)

# A build of torch stays installed until another TORCH_BACKEND is given.
$(VENV)/torch-%: | $(BIN)/pip $(UV)
	$(INSTALL) --reinstall-package torch torch
	@rm -f $(VENV)/torch-* && touch $@

$(VENV)/installed: pyproject.toml constraints.txt $(addprefix $(VENV)/torch-,$(TORCH_BACKEND)) | $(BIN)/pip $(UV)
	@echo "Installing qfleet into $(VENV)."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/extra-%: $(VENV)/installed | $(UV)
	$(INSTALL) --editable ".[$*]"
	@touch $@
