# Each target builds the virtual environment it needs. Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint notebooks bench bench-posthoc peers

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_mnist.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

notebooks: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q --nbmake --durations=0 colabs

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy

bench-posthoc: $(VENV)/has-examples
	$(BIN)/python -m benchmarks.posthoc
	$(BIN)/python -m benchmarks.posthoc_scale

# Records other libraries' outputs for tests/peers_test.py. Their pins need Python 3.11.
peers:
	for name in objax tensorflow torch; do $(PYTHON) -m venv .venv-$$name; done
	.venv-objax/bin/pip install -q objax==1.8.0 jax==0.4.23 jaxlib==0.4.23 numpy==1.26.4 scipy==1.12.0 six
	.venv-tensorflow/bin/pip install -q tensorflow==2.20.0 tf_keras==2.20.1
	.venv-tensorflow/bin/pip install -q --no-deps tf-models-official==2.20.0
	.venv-torch/bin/pip install -q torch==2.13.0 diffusers==0.43.0
	.venv-torch/bin/pip install -q --no-deps timm==1.0.32 ema-pytorch==0.8.3 torch-ema==0.3
	for name in objax tensorflow torch; do .venv-$$name/bin/python tests/record_peers.py $$name || exit; done

$(VENV)/has-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
