PYTHON ?= python3
BIN := .venv/bin
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= 2.14.1
REPORT ?= gpu-check.json
WORKERS ?= 2
# A file's tests share fixtures and reference runs, so they stay in one worker. WORKERS=0 runs without workers.
# Files start in alphabetical order: by default, one with a few long tests would start last.
PARALLEL = --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test-quick test test-all test-gpu-path lint benchmark benchmark-gpu gpu-check

demo: .venv/installed
	$(BIN)/python examples/demo.py

test-quick: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m "not slow" @tests/quick.txt

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) -m "not slow"

test-all: .venv/installed-harness
	$(BIN)/pytest $(PARALLEL)

# The CUDA code on the null GPU. For another torch: make test-gpu-path CUDA_TORCH=2.11.0 CUDA_VENV=.venv-cuda-2.11
test-gpu-path: $(CUDA_VENV)/installed-$(CUDA_TORCH)
	$(CUDA_VENV)/bin/pytest tests/gpu

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	if command -v shellcheck >/dev/null; then shellcheck -x .ci/run examples/*.sh examples/*/*.sh; else echo "shellcheck is not installed: skipped"; fi

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.throughput --json benchmarks/results.json --chart docs/speed.svg

# Needs no GPU. For a part of it: make benchmark-gpu ARGS="--cases gpt-1.3b --layers 2"
benchmark-gpu: $(CUDA_VENV)/installed-$(CUDA_TORCH)
	$(CUDA_VENV)/bin/python -m benchmarks.gpu $(ARGS)

# Installs nothing, since a compute node may reach no package index.
gpu-check:
	$(PYTHON) benchmarks/container_python.py -m benchmarks.gpu_check --report $(REPORT)

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "megalite needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/installed-dev: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --only-binary :all: megatron-core==0.16.1
	touch $@

# lm-evaluation-harness, for the tutorial. It sees .venv's packages, but its own would slow every import of transformers.
.venv/installed-harness: .venv/installed-dev
	$(BIN)/python -m venv .venv/harness
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' >"$$(echo .venv/harness/lib/python*/site-packages)/outer.pth"
	.venv/harness/bin/pip install --quiet 'lm_eval[hf]==0.4.13'
	touch $@

# flash-attn's Python layer alone, in a folder of its own so that tests can also run without it.
$(CUDA_VENV)/installed-$(CUDA_TORCH): requirements.txt requirements-gpu-path.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	rm -f $(CUDA_VENV)/installed-*
	grep -v '^torch==' requirements.txt >$(CUDA_VENV)/requirements.txt
	$(CUDA_VENV)/bin/pip install --quiet torch==$(CUDA_TORCH) -r $(CUDA_VENV)/requirements.txt -r requirements-gpu-path.txt
	FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE $(CUDA_VENV)/bin/pip install --quiet \
		--no-build-isolation --no-deps --upgrade --target $(CUDA_VENV)/flash-attn flash-attn==2.8.3.post2
	touch $@
