PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
SOURCES := $(shell find CMakeLists.txt cmake include src python/bindings -type f)
CXX_FILES = $(shell find include src python/bindings tests benchmarks examples -regex '.*\.\(hpp\|cpp\|cu\|cuh\)')
# The emulator needs CUDA's headers, though no GPU.
EMULATED := $(if $(shell command -v nvcc),emulated)
IN_VENV := PATH="$(BIN):$$PATH"

.PHONY: demo install test test-cpp test-python lint format stress bench engine-check gpu-wheel gpu-check clean
.NOTPARALLEL:

demo: install
	$(BIN)/trimtab demo

install: .venv/installed

.venv/tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q --group build
	touch $@

.venv/installed: .venv/tools $(SOURCES)
	$(IN_VENV) pip install -q --no-build-isolation -Cbuild-dir=build/python -e '.[torch]'
	cp build/python/python/bindings/_core.pyi python/trimtab/  # for mypy and editors
	touch $@

.venv/%-tools: .venv/tools
	$(BIN)/pip install -q --group $*
	touch $@

.venv/titan-tools: .venv/tools
	$(BIN)/pip install -q --no-deps --group titan
	touch $@

build-%: .venv/tools
	$(IN_VENV) cmake --preset $* --log-level=WARNING
	$(IN_VENV) cmake --build build/$* $(TARGET_$*:%=--target %)

TARGET_tsan := mover_test stress_test balanced_step
TARGET_emulated := _core

test: test-cpp test-python

test-cpp: build-release build-asan build-tsan
	$(BIN)/ctest --test-dir build/release --output-on-failure
	$(BIN)/ctest --test-dir build/asan --output-on-failure
	$(BIN)/ctest --test-dir build/tsan --output-on-failure --label-regex threads

test-python: install .venv/test-tools .venv/titan-tools $(EMULATED:%=build-%)
	$(if $(EMULATED),TRIMTAB_TEST_ON=emulated $(BIN)/pytest -q -n 2 --dist worksteal)
	$(BIN)/pytest -q -n 2 --dist worksteal

# The release build has nvcc's warnings, spills among them, as errors.
lint: install .venv/lint-tools .venv/test-tools .venv/titan-tools build-release
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(IN_VENV) cmake --preset emulated --log-level=WARNING
	@printf '%s\n' $(filter %.cpp,$(CXX_FILES)) | xargs -P $$(nproc) -n 1 $(BIN)/clang-tidy --quiet -p build/emulated

format: .venv/lint-tools
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# The full runs, of which `make test` has a slice.
stress: install .venv/test-tools build-release build-asan
	TRIMTAB_STRESS=1 build/release/tests/cpp/stress_test --gtest_filter='*Policy*'
	TRIMTAB_STRESS=1 build/asan/tests/cpp/stress_test --gtest_filter='*Arrays*'
	TRIMTAB_STRESS=1 $(BIN)/pytest -q tests/python/test_endurance.py

bench: install build-release
	build/release/benchmarks/planning_benchmark
	for name in interface placement foresight compare simulated; do $(BIN)/python benchmarks/$${name}_benchmark.py || exit; done
	$(BIN)/python benchmarks/timeline.py
	$(BIN)/trimtab calibrate -o build/hardware.toml
	for part in modes overheads predictions; do $(BIN)/python benchmarks/layer_benchmark.py $$part --hardware build/hardware.toml || exit; done

# $(PYTHON) is one that has trimtab, pytest, and vLLM or SGLang.
engine-check:
	$(PYTHON) -m pytest -q tests/engines

# Builds, for the Python version of $(PYTHON), a wheel that needs only glibc and the NVIDIA driver.
# CUDAARCHS selects the GPUs. The check's pure-Python tools go beside it.
WHEEL_DIRECTORY := build/gpu/wheels
gpu-wheel:
	$(PYTHON) -m venv --clear build/gpu/venv
	build/gpu/venv/bin/pip install -q 'pip>=25.1'
	build/gpu/venv/bin/pip install -q --group build
	rm -rf $(WHEEL_DIRECTORY)
	PATH="$(CURDIR)/build/gpu/venv/bin:$$PATH" pip wheel -q --no-build-isolation --no-deps \
		-w $(WHEEL_DIRECTORY) . --group gpu-check -Ccmake.define.TRIMTAB_CUDA=ON
	(git describe --always --dirty || echo unknown) > $(WHEEL_DIRECTORY)/commit.txt

# With WHEELS=directory this needs no compiler and no network. $(PYTHON) has PyTorch and pytest.
REPORT_DIRECTORY ?= build/gpu/report
gpu-check: $(if $(WHEELS),,gpu-wheel)
	@test -z "$(WHEELS)" -o -f "$(WHEELS)/commit.txt" || \
		{ echo 'WHEELS is $(WHEELS), expected a directory that make gpu-wheel wrote' >&2; exit 1; }
	rm -rf build/gpu/site
	$(PYTHON) -m pip install -q --no-deps --no-index --target build/gpu/site \
		"$(or $(WHEELS),$(WHEEL_DIRECTORY))"/*.whl
	PYTHONPATH=build/gpu/site:tests/python:benchmarks TRIMTAB_TEST_ON=cuda $(PYTHON) -m gpu_check \
		--output-directory "$(REPORT_DIRECTORY)" $(if $(TRACE),--trace "$(TRACE)") \
		--commit "$$(cat "$(or $(WHEELS),$(WHEEL_DIRECTORY))/commit.txt")" $(if $(STAGES),--stages $(STAGES))

clean:
	rm -rf build .venv
