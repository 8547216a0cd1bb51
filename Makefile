# Each target builds the virtual environment it needs, with the releases in
# constraints.txt. Python 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

SITE ?= out/site

.PHONY: demo test lint docs notebooks bench bench-gpu bench-posthoc bench-checkpoints \
	bench-buckets bench-distributed bench-memory bench-search bench-follow evidence peers producers \
	constraints simulation score-samples published-models dist

demo: $(VENV)/has-examples
	$(BIN)/python examples/train_mnist.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --dist worksteal

# Far more of what tests/checkpoints/history samples. It takes about an hour.
simulation: $(VENV)/has-test
	$(BIN)/python -m tests.checkpoints.history.beside_a_manager
	$(SIMULATE) local hugging_face 0 1600
	$(SIMULATE) local orbax 1600 2000
	for where in gs s3; do for kind in hugging_face orbax; do \
		$(SIMULATE) $$where $$kind 2000 2010 || exit; done; done
SIMULATE = $(BIN)/python -m tests.checkpoints.history.simulation

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict --site-dir $(SITE)

# The source distribution, and the wheel that is built from it.
dist:
	$(PYTHON) -m venv .venv-dist
	.venv-dist/bin/pip install -q build twine
	rm -rf out/dist
	.venv-dist/bin/python -m build --outdir out/dist
	.venv-dist/bin/twine check --strict out/dist/*

notebooks: $(VENV)/has-dev
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -q --nbmake --durations=0 colabs

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.accuracy
	$(BIN)/python -m benchmarks.labels

# Without a GPU, XLA's CUDA plugin (0.5 GB) compiles for an H100. JAX must not load it.
bench-gpu: $(VENV)/has-test
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	plugin=$(VENV)/cuda-$$version; \
	{ test -d $$plugin || $(BIN)/python -m pip install -q --no-deps --target $$plugin \
		jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12; } && \
	$(BIN)/python -m benchmarks.gpu --plugin=$$plugin

bench-checkpoints: $(VENV)/has-posthoc
	$(BIN)/python -m pip install -q huggingface-hub
	$(PYTHON) -m venv .venv-mergekit
	.venv-mergekit/bin/pip install -q torch==2.13.0 mergekit==0.1.5
	$(BIN)/python -m benchmarks.checkpoints --mergekit=.venv-mergekit/bin/mergekit-yaml

bench-buckets: $(VENV)/has-gcs
	$(BIN)/python -m benchmarks.buckets

bench-distributed: $(VENV)/has-gcs
	$(BIN)/python -m benchmarks.distributed

bench-memory: $(VENV)/has-posthoc
	$(BIN)/python -m benchmarks.memory

bench-search: $(VENV)/has-examples
	$(BIN)/python -m benchmarks.search

bench-follow: $(VENV)/has-test
	$(BIN)/python -m benchmarks.follow

evidence: $(VENV)/has-examples
	$(BIN)/python -m benchmarks.evidence
	$(BIN)/python docs/plot_evidence.py

bench-posthoc: $(VENV)/has-examples
	$(BIN)/python -m benchmarks.posthoc
	$(BIN)/python -m benchmarks.posthoc_scale

# Records other libraries' outputs for tests/peers_test.py. Their pins need Python 3.11,
# and Kauldron needs 3.12.
peers:
	for name in objax tensorflow torch; do $(PYTHON) -m venv .venv-$$name; done
	.venv-objax/bin/pip install -q objax==1.8.0 jax==0.4.23 jaxlib==0.4.23 numpy==1.26.4 scipy==1.12.0 six
	.venv-tensorflow/bin/pip install -q tensorflow==2.20.0 tf_keras==2.20.1
	.venv-tensorflow/bin/pip install -q --no-deps tf-models-official==2.20.0
	.venv-torch/bin/pip install -q torch==2.13.0 diffusers==0.43.0
	.venv-torch/bin/pip install -q --no-deps timm==1.0.32 ema-pytorch==0.8.3 torch-ema==0.3
	python3.12 -m venv .venv-keras
	.venv-keras/bin/pip install -q keras==3.16.0 kauldron==1.4.4 jax==0.10.2 "numpy<2.6"
	for name in objax tensorflow torch keras; do .venv-$$name/bin/python tests/record_peers.py $$name || exit; done

# Records what real evaluation tools print, for tests/checkpoints/search/scores_test.py.
score-samples:
	$(PYTHON) -m venv .venv-scores
	.venv-scores/bin/pip install -q torch==2.13.0 transformers==5.27.1 accelerate==1.16.0 \
		lm-eval==0.4.13 sacrebleu==2.6.0
	HF_DATASETS_OFFLINE=1 .venv-scores/bin/python tests/record_scores.py

# Real transformers, diffusers, PEFT, timm and ema-pytorch on either side of this library.
producers:
	$(PYTHON) -m venv .venv-producers
	.venv-producers/bin/pip install -q -e ".[posthoc]" torch==2.13.0 transformers==5.27.1 \
		diffusers==0.43.0 peft==0.22.0 accelerate equinox ema-pytorch==0.8.3
	.venv-producers/bin/pip install -q --no-deps timm==1.0.32
	.venv-producers/bin/python -m tests.producers

# Muon's axes on models from PyPI, and timm's own layer-wise factors.
published-models: .venv-tunix/has-trainer .venv-producers/has-trainer
	.venv-tunix/bin/uv pip install -q --python .venv-tunix -e . equinox einops loguru lz4 \
		requests semver jaxtyping safetensors tokamax jax==0.11.0 flax==0.12.8
	.venv-tunix/bin/uv pip install -q --python .venv-tunix --no-deps equimo==1.1.0 \
		jax-image-models==0.4.0
	JAX_PLATFORMS=cpu .venv-tunix/bin/python -m tests.published.check_muon
	.venv-producers/bin/pip install -q --no-deps timm==1.0.32
	.venv-producers/bin/python tests/published/record_timm.py

# Real trainers load and resume from `average --drop_in` outputs; see docs/trainers.md.
# Each has an environment of its own, and runs with no network. Linux only.
PYTHON312 ?= python3.12
TRAINERS = $(addprefix trainer-,maxtext following tunix kauldron levanter transformers)
.PHONY: trainers $(TRAINERS)

trainers: $(TRAINERS)

trainer-maxtext trainer-tunix trainer-kauldron trainer-levanter: trainer-%: .venv-%/has-trainer
trainer-following: .venv-maxtext/has-trainer
trainer-transformers: .venv-producers/has-trainer
$(TRAINERS): | $(BIN)/optax-ema
	JAX_PLATFORMS=cpu DECOUPLE_GCLOUD=TRUE WANDB_MODE=disabled HF_HUB_OFFLINE=1 \
		HF_HUB_DISABLE_TELEMETRY=1 unshare --map-root-user --net \
		$(dir $(filter %/has-trainer,$^))bin/python -m tests.trainers.run_$(@:trainer-%=%) $(BIN)/optax-ema

$(BIN)/optax-ema:
	$(MAKE) $(VENV)/has-posthoc

TRAINER_VENV = $(PYTHON312) -m venv $(@D) && $(@D)/bin/pip install -q uv==0.13.15
TRAINER_INSTALL = $(@D)/bin/uv pip install -q --python $(@D)

# MaxText lists its requirements only in extras. This takes those of `tpu` that have no
# platform marker, which leaves out libtpu.
.venv-maxtext/has-trainer:
	$(TRAINER_VENV)
	$(TRAINER_INSTALL) --no-deps maxtext==0.2.7
	sed -n "s/^Requires-Dist: \(.*\); extra == 'tpu'$$/\1/p" \
		$(@D)/lib/*/site-packages/maxtext-*.dist-info/METADATA > $(@D)/requirements.txt
	$(TRAINER_INSTALL) -r $(@D)/requirements.txt jax==0.12.1 flax==0.12.12 orbax-checkpoint==0.12.13
	touch $@

.venv-tunix/has-trainer:
	$(TRAINER_VENV)
	$(TRAINER_INSTALL) google-tunix==0.1.8 jax==0.11.0 flax==0.12.8 orbax-checkpoint==0.12.13
	touch $@

# Kauldron imports TensorFlow, which fails with NumPy 2.6.
.venv-kauldron/has-trainer:
	$(TRAINER_VENV)
	$(TRAINER_INSTALL) kauldron==1.4.4 jax==0.10.2 flax==0.12.8 orbax-checkpoint==0.12.13 \
		"numpy<2.6"
	touch $@

.venv-levanter/has-trainer:
	$(TRAINER_VENV)
	$(TRAINER_INSTALL) --prerelease=allow marin-levanter==0.2.227.dev40316220070 \
		jax==0.11.2 tensorstore==0.1.84
	touch $@

# This is the environment of `make producers`, so it has the same Python.
.venv-producers/has-trainer:
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0 transformers==5.27.1 accelerate==1.16.0
	touch $@

# Real programs train with `update_ema` in place of their own average. Each has the
# releases that it runs on, and no network. Linux only.
PROGRAMS = $(addprefix program-,brax flaxdiff rejax)
.PHONY: programs $(PROGRAMS)

programs: $(PROGRAMS)

$(PROGRAMS): program-%: .venv-%/has-program
	JAX_PLATFORMS=cpu unshare --map-root-user --net .venv-$*/bin/python -m tests.programs.run_$*

PINS_brax = brax==0.14.2 jax==0.6.2 flax==0.10.7 orbax-checkpoint==0.11.24
PINS_rejax = rejax==0.1.3 gymnax==0.0.9 jax==0.10.2 flax==0.12.8
PINS_flaxdiff = jax==0.5.3 flax==0.10.2 optax==0.2.4 orbax-checkpoint==0.11.13 \
	clu einops termcolor tqdm
# FlaxDiff's other requirements are for its data loaders.
ALONE_flaxdiff = flaxdiff==0.2.11

.venv-%/has-program: pyproject.toml
	$(PYTHON) -m venv $(@D) && $(@D)/bin/pip install -q uv==0.13.15
	$(TRAINER_INSTALL) $(PINS_$*) -e ".[posthoc]"
	$(if $(ALONE_$*),$(TRAINER_INSTALL) --no-deps $(ALONE_$*))
	touch $@

# Moves constraints.txt to the newest releases. It needs uv.
constraints:
	uv pip compile -q pyproject.toml --extra=dev --extra=docs --universal --upgrade \
		--python-version=3.11 --no-annotate --custom-compile-command="make constraints" \
		--output-file=constraints.txt

$(VENV)/has-%: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[$*]"
	touch $@
