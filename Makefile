# uv finds the interpreter that .python-version names, and downloads it if the machine has none.
UV := $(or $(shell command -v uv),$(CURDIR)/.uv/bin/uv)
# NeMo Gym needs 3.13.14 or later, and its Hydra does not start on 3.14.
NEMO_GYM_PYTHON ?= 3.13
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode --python .venv --constraints constraints.txt --editable
RUNTIME := .venv/runtime-installed
DEVELOPMENT := .venv/development-installed

.PHONY: quickstart test test-gpu test-vllm test-peers lint docs constraints

quickstart: $(RUNTIME)
	$(BIN)/rollforge train quickstart

# Single-threaded processes, since the models are tiny. On two cores, the third runs while another waits for a disk or a
# timeout. The tests of a file may share a server or a Ray cluster.
test: $(DEVELOPMENT)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 3 --dist loadfile --no-loadscope-reorder

# The kernel, engine and training tests on a GPU. It installs nothing: PYTHON is an interpreter with the dependencies.
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "PyTorch finds no CUDA device"'
	PYTHONPATH=$(CURDIR)/src:$$PYTHONPATH HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q --tb=short \
		--numprocesses 8 -m gpu_suite $(sort $(shell grep -rl --include='test_*.py' gpu_suite tests) $(wildcard tests/*/cuda))

# Tests against a real vLLM server. It has its own virtual environment, because it pins its dependencies.
test-vllm: $(DEVELOPMENT) .venv/vllm/installed
	ROLLFORGE_TEST_VLLM=$(CURDIR)/.venv/vllm/bin/vllm $(BIN)/pytest -q tests/cluster/test_vllm.py tests/serve/test_model_server.py

.venv/vllm/installed: | $(UV)
	UV=$(UV) tests/support/install_vllm.sh .venv/vllm
	touch $@

# Tests against NeMo Gym's servers and graders. Its Ray makes outbound requests, so they run with loopback only.
test-peers: $(DEVELOPMENT) .venv/nemo-gym/installed
	ROLLFORGE_TEST_NEMO_GYM=$(CURDIR)/.venv/nemo-gym unshare --net --map-root-user \
		sh -c 'ip link set lo up && $(BIN)/pytest -q tests/*/test_*nemo_gym*.py'

.venv/nemo-gym/installed: tests/support/nemo_gym_requirements.txt | $(UV)
	$(UV) venv --quiet --clear --python $(NEMO_GYM_PYTHON) .venv/nemo-gym
	$(UV) pip install --quiet --compile-bytecode --python .venv/nemo-gym --requirements $<
	touch $@

lint: $(DEVELOPMENT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEVELOPMENT)
	$(BIN)/python -m rollforge.cli.reference > docs/settings.md
	$(BIN)/python -m rollforge.cli.api_reference > docs/api.md

# Pins the latest release of every dependency.
constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --all-extras --no-header --no-annotate --python $(shell cat .python-version) \
		--output-file constraints.txt pyproject.toml

# pip runs outside the checkout, where pyenv does not apply .python-version to python3.
$(CURDIR)/.uv/bin/uv:
	cd / && python3 -m pip install --quiet --target $(CURDIR)/.uv uv

.venv/created: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	touch $@

$(RUNTIME): .venv/created pyproject.toml constraints.txt | $(UV)
	$(INSTALL) .
	touch $@

$(DEVELOPMENT): .venv/created pyproject.toml constraints.txt | $(UV)
	$(INSTALL) '.[dev,datasets,mcp,mini-swe-agent,mlflow,onnx,quantization,ray,reasoning-gym,tensorboard,wandb]'
	touch $@ $(RUNTIME)
