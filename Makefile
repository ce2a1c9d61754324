PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)

.PHONY: demo test extended quick launchers gpu bench chaos

# Trains examples/byte_lm. Run it again and it finds the run finished; remove runs/byte_lm to start over.
demo: .venv/demo.stamp
	$(BIN)/drawbar run examples/byte_lm/byte_lm.yaml

# The whole matrix, from built wheels. Three environments at a time, as installs and waiting tests leave cores idle.
test: .venv/tox.stamp
	$(BIN)/tox run-parallel --parallel 3 --parallel-no-spinner

# The slow variants that `make test` leaves out, which tests/extended.txt lists. Run them before a release.
extended: .venv/dev.stamp
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m extended

# For daily work: the source as it stands, without the tests that start processes.
quick: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m pytest -q -n 2 -m "not slow and not extended"

# SLURM's daemons and torchrun's agents, on a network of their own with only loopback. It needs root, and Debian's
# slurmctld, slurmd, slurm-client, munge and iproute2. SLURM resolves no name unless there is a second address.
launchers: .venv/dev.stamp
	unshare --net --uts --pid --fork --mount-proc sh -c \
		'ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && "$$@"' - \
		$(BIN)/python -m pytest -q tests/launchers $(LAUNCHERS)

# A first verdict on a CUDA device within ten minutes. It uses the torch that $(PYTHON) has, and installs nothing.
gpu:
	$(PYTHON) tests/gpu_verdict.py

# Drawbar beside its peers, in an environment of their own. Choose with, say, BENCH="step startup --markdown".
bench: .bench/stamp
	.bench/bin/python -m benchmarks $(BENCH)

# A thousand faults over real runs. Choose with, say, CHAOS="--seed 7 --run 12".
chaos: .venv/dev.stamp
	$(BIN)/python tests/chaos $(CHAOS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: $(PROJECTS) constraints.txt | $(BIN)/python
	$(INSTALL) -e . -e plugins/losses -e plugins/mixers -e plugins/tensorboard
	touch $@

.venv/tox.stamp: | $(BIN)/python
	$(INSTALL) "tox>=4.20"
	touch $@

# First without extras: an older pip looks for a plugin that another one needs on the index, if it is named with one.
.venv/dev.stamp: $(PROJECTS) constraints.txt tests/requirements.txt | $(BIN)/python
	$(INSTALL) -e . $(foreach plugin,$(wildcard plugins/*),-e $(plugin))
	$(INSTALL) -r tests/requirements.txt ruff==0.17.8 -e . $(foreach plugin,$(wildcard plugins/*),-e "$(plugin)[test]")
	touch $@

.bench/stamp: $(PROJECTS) constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .bench
	.bench/bin/python -m pip install --quiet --constraint constraints.txt -r benchmarks/requirements.txt \
		-e . $(foreach plugin,$(wildcard plugins/*),-e $(plugin))
	touch $@
