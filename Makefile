# Every target sets up .venv and builds hotgrad into it, again whenever a source has changed.
PYTHON ?= python3
VENV ?= .venv
# Which extra of pyproject.toml `make test` installs, and further arguments for pytest.
EXTRA ?= test
ARGS ?=
# What to install: this folder, or a wheel.
FROM ?= .
# The instruction sets to build: all, a list, or native, which is the widest that this processor runs.
# A native build is also a quick one, as meson.options describes.
BUILD_FOR ?= $(if $(filter fuzz fuzz-backend benchmark benchmark-gpu,$(MAKECMDGOALS)),all,native)
# How many cases `make fuzz` runs, and which.
CASES ?= 20000
SEED ?= 0

IN_VENV = PATH="$(abspath $(VENV))/bin:$$PATH"
# Folders are listed too, so that removing a file counts as a change.
SOURCES = pyproject.toml $(wildcard meson.*) $(shell find src -name __pycache__ -prune -o -print)
PYPROJECT = import tomllib; settings = tomllib.load(open("pyproject.toml", "rb"))
BUILD_TOOLS = $(PYPROJECT); print(*settings["build-system"]["requires"], sep="\n")
DEMO_PACKAGES = $(PYPROJECT); print(*settings["project"]["optional-dependencies"]["demo"], sep="\n")

.PHONY: demo test test-sim test-compiled test-gpu test-arm64 test-avx512 test-windows \
    test-newest-python check-macos translate fuzz fuzz-backend sanitize wheel lint docs benchmark benchmark-gpu clean always

# Installing the example's packages takes one core, so it goes on beside the build.
demo: $(VENV)/.build-tools
	$(IN_VENV) python -c '$(DEMO_PACKAGES)' > $(VENV)/demo.txt
	$(IN_VENV) python -m pip install --quiet --no-compile --requirement $(VENV)/demo.txt & \
	    PIP_NO_DEPS=1 $(MAKE) --no-print-directory $(VENV)/.with-demo; built=$$?; \
	    wait $$! && exit $$built
	$(IN_VENV) python examples/digits.py

test: $(VENV)/.with-$(EXTRA)
	$(IN_VENV) pytest $(ARGS)

test-sim: $(VENV)/.with-dev
	$(IN_VENV) pytest --cuda=simulator $(ARGS)

test-compiled: $(VENV)/.with-dev
	$(IN_VENV) pytest --cuda=compiled $(ARGS)

test-gpu: $(VENV)/.with-dev-gpu
	$(IN_VENV) pytest --cuda=gpu $(ARGS)

test-arm64: $(VENV)/.build-tools
	$(IN_VENV) .ci/arm64 $(ARGS)

test-avx512: $(VENV)/.with-dev
	$(IN_VENV) .ci/avx512

test-windows: $(VENV)/.build-tools
	$(IN_VENV) .ci/windows $(ARGS)

test-newest-python: translate
	$(IN_VENV) .ci/newest-python $(ARGS)

check-macos: translate
	$(IN_VENV) .ci/macos

translate: $(VENV)/.build-tools
	$(IN_VENV) .ci/translate

fuzz: $(VENV)/.with-dev
	$(IN_VENV) python -m fuzz --cases $(CASES) --seed $(SEED) $(ARGS)

fuzz-backend: $(VENV)/.with-dev
	$(IN_VENV) python -m fuzz.operator_database $(ARGS)

sanitize: $(VENV)/.with-dev
	$(IN_VENV) .ci/sanitize $(ARGS)

# The wheel is built from the sdist. On Linux it is then stripped, and tagged by auditwheel.
wheel: $(VENV)/.build-tools
	$(IN_VENV) python -m pip install --quiet build 'auditwheel; sys_platform == "linux"' \
	    'patchelf; sys_platform == "linux"'
	rm -rf dist
	$(IN_VENV) python -m build --no-isolation > $(VENV)/wheel.log || \
	    { tail -n 50 $(VENV)/wheel.log; exit 1; }
	if [ "$$(uname)" = Linux ]; then \
	    $(IN_VENV) auditwheel repair --strip --wheel-dir dist dist/*.whl 2> $(VENV)/wheel.log || \
	    { tail $(VENV)/wheel.log; exit 1; }; rm dist/*-linux_*.whl; fi
	@ls dist/*

lint: $(VENV)/.with-dev
	$(IN_VENV) .ci/lint

docs: $(VENV)/.with-docs
	$(IN_VENV) mkdocs build --strict

benchmark: $(VENV)/.with-benchmark
	$(IN_VENV) pytest --benchmark $(ARGS)

benchmark-gpu: $(VENV)/.with-dev-gpu
	$(IN_VENV) pytest --benchmark --system-allocator --quick benchmarks/test_gpu.py $(ARGS)

clean:
	rm -rf build dist $(VENV)

$(VENV)/.build-tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	    { echo "hotgrad needs Python 3.11 or later: name one with make PYTHON=..."; exit 1; }
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(IN_VENV) python -c '$(BUILD_TOOLS)' > $(VENV)/build-tools.txt
	$(IN_VENV) python -m pip install --quiet ninja --requirement $(VENV)/build-tools.txt
	touch $@

# Rewritten only when the choice changes, which then counts as a changed source.
$(VENV)/.build-for: $(VENV)/.build-tools always
	@echo '$(BUILD_FOR)' | cmp -s - $@ || echo '$(BUILD_FOR)' > $@

# Without isolation and in a folder that stays, a second build compiles only what changed.
$(VENV)/.with-%: $(VENV)/.build-tools $(VENV)/.build-for $(SOURCES)
	@echo "Building hotgrad (instruction sets: $(BUILD_FOR)). The first time takes a minute or more."
	$(IN_VENV) python -m pip install --quiet --no-build-isolation \
	    --config-settings setup-args=-Dtargets=$(filter-out all,$(BUILD_FOR)) \
	    --config-settings setup-args=-Dquick=$(if $(filter native,$(BUILD_FOR)),true,false) \
	    --config-settings build-dir=$(VENV)/build '$(FROM)[$*]'
	touch $@
