# Each target sets up whatever it needs, inside .venv and the user's cache folder.
# 3.14, since onnxruntime has no build for 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
GPU_PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt
GPU_INSTALL = $(GPU_PYTHON) -m pip install --quiet --no-compile --target "$$PYTHONPATH" --constraint constraints.txt
# The strict mode links each source file under its installed name, which mypy and editors can follow.
EDITABLE := --config-settings-package clickcross:editable_mode=strict --editable
# A folder's time changes when a file is added to it, and a new file needs a new link.
LAYOUT := pyproject.toml setup.py constraints.txt $(shell find common dags etl features jobs serving train -type d ! -name __pycache__)

.PHONY: demo airflow test quick docs lint format benchmark benchmark-serving gpu-check java

demo: java .venv/.core
	$(BIN)/clickcross demo
	@echo "Before those, put clickcross on your PATH: source $(BIN)/activate"

airflow: java .venv/.dev
	$(BIN)/python examples/local_airflow.py

# The last line is the CPU form of `gpu-check`, on a Python as bare as a GPU machine's.
test: java lint quick .venv/.horovod .venv/bare
	$(PYTEST) -m slow --ignore tests/gpu
	$(MAKE) gpu-check GPU_PYTHON=.venv/bare/bin/python ARGS="--device auto --rows 1000 --epochs 1 --batch-sizes 512"

# Java is hidden, so that a test which needs it fails until it is marked slow.
quick: .venv/.dev
	$(BIN)/ruff check .
	JAVA_HOME=/nonexistent $(PYTEST) -m "not slow" --ignore tests/gpu

docs: .venv/.core
	$(BIN)/python docs/generate_api.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

benchmark: java .venv/.core .venv/fbgemm
	$(INSTALL) --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.compare $(ARGS)

benchmark-serving: java .venv/.core
	$(INSTALL) --requirement benchmarks/requirements.txt $(EDITABLE) ".[serve]"
	$(BIN)/python -m benchmarks.serving $(ARGS)

# With the machine's own Python, torch, NumPy, pyarrow and Numba. The small libraries go into a temporary folder, and
# the link gives the checkout its installed name.
gpu-check:
	export PYTHONPATH=$$(mktemp -d) && trap 'rm -r "$$PYTHONPATH"' EXIT && ln -s "$$PWD" "$$PYTHONPATH/clickcross" && \
	$(GPU_INSTALL) --requirement tests/gpu/requirements.txt && \
	$(GPU_INSTALL) --no-deps petastorm pandas && \
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses auto --maxprocesses 8 --confcutdir tests/gpu tests/gpu && \
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

java:
	@test -x "$(JAVA_HOME)/bin/java" || command -v java >/dev/null || { \
		echo "Spark needs Java 25. On Debian or Ubuntu: sudo apt-get install openjdk-25-jre-headless"; exit 2; }

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "clickcross needs Python 3.14: make PYTHON=python3.14")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/.core: $(LAYOUT) | $(BIN)/uv
	$(INSTALL) --reinstall-package clickcross $(EDITABLE) .
	@touch $@

.venv/.dev: .venv/.core
	$(INSTALL) $(EDITABLE) ".[dev,airflow,horovod,s3,serve,mlflow]"
	@touch $@

.venv/bare: constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@/bin/python --compile-bytecode --constraint constraints.txt torch numpy pyarrow numba

# FBGEMM's newest release loads only with an earlier torch.
.venv/fbgemm: benchmarks/peers/fbgemm-requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@/bin/python --requirement $< || { rm -r $@; exit 1; }

.venv/.horovod: constraints.txt train/distributed/horovod_build.py | .venv/.dev
	$(BIN)/clickcross install horovod
	@touch $@
