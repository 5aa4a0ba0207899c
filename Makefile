# Each target first makes .venv, at the versions in constraints.txt. PYTHON picks the interpreter.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt

# Without this, Python run from here would import triton_kernels/ as a top-level package.
export PYTHONSAFEPATH := 1

.PHONY: run test test-fast test-long test-sglang lint pins install sglang

run: install
	$(BIN)/altkv transfer

test: install
	$(PYTEST) -m "not long and not sglang"

test-fast: install
	$(PYTEST) -m fast

# Real engines for each kind of cache, and against the last release and vLLM 0.34.
# ALTKV_ALL_ENGINES=1 adds more. The migration runs alone, as NixlConnector's threads spin.
MIGRATION := tests/vllm_plugin/test_engines_migration.py
test-long: install .venv/vllm-0.34/installed
	$(PYTEST) -m "long and not sglang" --ignore $(MIGRATION)
	$(BIN)/pytest $(MIGRATION)

test-sglang: sglang
	$(PYTEST) -m sglang

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# What a package requires can depend on Python's version, and the tests run on only one.
pins: install
	for version in 3.11 3.12 3.13 3.14; do \
		$(BIN)/uv pip compile --quiet --all-extras --python-version $$version \
			-c constraints.txt pyproject.toml > /dev/null || exit; \
	done

install: .venv/installed

sglang: .venv-sglang/installed

# The link puts the package on Python's path. Without it, a script beside this checkout would import
# the checkout's own folder, if that is called altkv, as an empty package.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt uv
	$(INSTALL) --editable '.[dev,jax,plots,vllm]'
	mkdir -p .venv/source && ln -sfn ../../altkv .venv/source/altkv
	echo ../../../source > "$$(echo .venv/lib/python*/site-packages)/altkv-source.pth"
	touch $@

# vLLM 0.34 has the same torch, so only what differs is installed. Tests put it first on the path.
.venv/vllm-0.34/installed: .venv/installed constraints-vllm-0.34.txt
	rm -rf $(@D)
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $(@D) -r constraints-vllm-0.34.txt
	touch $@

# SGLang for the CPU. It borrows torch and the like from .venv through links, in the place of the
# gigabytes of CUDA packages that it pins. It would import vLLM and FlashInfer if it could see them.
SGLANG_INSTALL := $(BIN)/uv pip install --python .venv-sglang/bin/python --no-deps
.venv-sglang/installed: .venv/installed constraints-sglang.txt
	rm -rf $(@D)
	$(BIN)/python -m venv --without-pip $(@D)
	$(SGLANG_INSTALL) --editable .
	$(SGLANG_INSTALL) --compile-bytecode -r constraints-sglang.txt
	mkdir $(@D)/borrowed && ln -s ../../altkv $(@D)/borrowed/altkv
	cd $(@D)/borrowed && ln -s ../../.venv/lib/python*/site-packages/* . && rm vllm* flashinfer* *altkv?*
	echo ../../../borrowed > "$$(echo $(@D)/lib/python*/site-packages)/borrowed.pth"
	touch $@
