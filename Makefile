PYTHON ?= python3
BUDGET ?= standard
CPU_WHEELS ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin
TRAIN = $(BIN)/python -m hcl_bench.train budget=$(BUDGET) $(if $(LAUNCHER),-m launcher=$(LAUNCHER))
PYTEST = $(BIN)/pytest --numprocesses auto

# Training installs only what it needs: EXTRAS (such as "timm tensorboard"), the launcher's extra,
# and gensim for 20 Newsgroups. For other text, pass EXTRAS=gensim.
EXTRA_joblib := joblib
EXTRA_slurm := submitit
EXTRA_submitit_local := submitit
TRAIN_EXTRAS := $(EXTRAS) $(EXTRA_$(LAUNCHER)) $(if $(findstring newsgroups,$(ARGS)),gensim)
TRAIN_STAMPS := .venv/installed $(TRAIN_EXTRAS:%=.venv/installed-%)

# Cheapest first, so that an interrupted study has filled the most rows.
ROWS ?= mnist_lenet5,fmnist_lenet5,cifar10_lenet5,cifar100_lenet5,$\
        mnist_hinton,fmnist_hinton,cifar10_hinton,cifar100_hinton,$\
        fmnist_resnet,cifar10_resnet,cifar100_resnet,cifar10_resnet_aug,cifar100_resnet_aug
TABLE1 = $(TRAIN) -m +experiment=$(ROWS) whole_table1=true $(ARGS)

.PHONY: run test test-unit bench reproduce-table1 reproduce-table2
.NOTPARALLEL:  # pip cannot install into one environment concurrently

run: $(TRAIN_STAMPS)
	$(TRAIN) $(ARGS)

test: .venv/installed-dev .venv/installed-gensim
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) $(ARGS)

test-unit: .venv/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

bench: .venv/installed
	$(BIN)/python scripts/benchmarks/run_benchmarks.py $(ARGS)

# The dry run estimates the whole table's cost. A row that fails there must not block the others.
reproduce-table1: $(TRAIN_STAMPS)
	$(if $(filter dry_run=true,$(ARGS)),,-$(TABLE1) dry_run=true)
	$(TABLE1)

reproduce-table2: $(TRAIN_STAMPS) .venv/installed-gensim
	$(TRAIN) +experiment=newsgroups_hierarchical $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(if $(filter cpu,$(TORCH)),$(BIN)/python -m pip install torch torchvision --index-url $(CPU_WHEELS))
	$(BIN)/python -m pip install --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

.venv/installed-gensim: .venv/installed
	$(BIN)/python -m pip show --quiet gensim || $(BIN)/python -m hcl_bench.install_gensim
	touch $@
