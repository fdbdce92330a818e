PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/dev
CMAKE_ARGS ?=
PYTEST_ARGS ?= --numprocesses=auto --maxprocesses=4

BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
export PATH := $(BIN):$(PATH)
# Packages are installed without bytecode, and every test process would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

CPP_FILES := $(shell find src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint format build configure clean

# Only the C++ tests need GoogleTest.
TESTS := OFF
test lint: TESTS := ON

demo: build
	$(BIN)/python examples/demo.py

# Threads that spin while they wait would take the cores from the other test processes.
test: build
	$(BIN)/cmake --build $(BUILD) --target fulmen_tests
	$(BUILD)/fulmen_tests --gtest_brief=1
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest $(PYTEST_ARGS)

# Needs clang-format and clang-tidy 14. The quick checks come first.
lint: configure
	$(BIN)/python tools/check_includes.py
	$(BIN)/python tools/check_imports.py
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/python tools/tidy.py $(BUILD)

format: $(INSTALLED)
	@clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

build: configure
	$(BIN)/cmake --build $(BUILD) --target _C

configure: $(INSTALLED)
	$(BIN)/cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	  -DPython_EXECUTABLE=$(BIN)/python -DFULMEN_IN_PLACE=ON -DFULMEN_TESTS=$(TESTS) $(CMAKE_ARGS)

clean:
	rm -rf $(BUILD) python/fulmen/_C*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The .pth file makes the environment import fulmen from this tree, where the extension is built.
$(INSTALLED): requirements/dev.txt requirements/no-deps.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts -r requirements/dev.txt
	$(BIN)/python -m pip install --quiet --no-compile --no-deps -r requirements/no-deps.txt
	echo "$(CURDIR)/python" > "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/fulmen.pth"
	touch $@
