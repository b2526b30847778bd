PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint constraints.txt
# TORCH=cpu takes that build from PyTorch's own index, which on Linux saves about 3 GB of CUDA.
TORCH_INDEX ?= $(if $(TORCH),https://download.pytorch.org/whl/$(TORCH))

# The pinned torch has no build for Python 3.15.
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2> /dev/null
VERSION := -c 'import sys; print(sys.version_info[:2])'
PLACE := "$$(cd .venv && pwd -P)"
fail = { echo "error: $(1)" >&2; exit 2; }
delete = $(call fail,$(1); delete it with 'rm -r .venv' and try again)

CANONICAL := --log_dir logs/knee_controls/canonical logs/canonical_eps
SWITCHED := --where eps=1e-8,1e-6
CONSTANT_SEED0 := logs/knee_controls/canonical/*seed0_*.csv logs/canonical_eps/*seed0_*e128_exact*.csv
PAIRED := --versus method=adamw --within
RACE := examples/race.txt --trials 24 --seeds 20 --versus method=adamw --report steps_to_touch seconds --log_dir logs/race
METHOD_NAMES := --rename adamw=AdamW adamw_constant='AdamW with no schedule' clamp=Clamp sphere=Sphere \
	grokfast=Grokfast ortho=Ortho muon=Muon
RACE_NAMES := $(METHOD_NAMES) steps_to_touch='steps to first touch' seconds='CPU seconds' test_acc='test accuracy'
NGPT_TUNED := examples/ngpt_tuned.txt --trials 24 --y heldout_loss --log_dir logs/ngpt_tuned --report_only \
	--columns val_loss --rename heldout_loss='held-out loss (nats)' val_loss='validation loss (nats)'
VERSUS_WIDE_GPT := --versus arch=gpt --versus width=38
MUON_AT_ITS_RATE := --where tag=$$(basename -s .csv logs/race/batches/*512_steps*.csv logs/race/batches/*ratio9*.csv | paste -sd, -)
# A report's printed table goes beside its figure. The shell opens the file first, so it needs the folder.
report = mkdir -p $(1) && $(BIN)/python $(2) --out_dir $(1) --table_format github > $(1)/table.md
# Only a report's table. Its other files go to reports/ in its log folder, which git ignores.
table = $(BIN)/python $(2) --table_format github > $(1)

.PHONY: venv install demo test lint results bench ship

# `activate` is the last file that venv writes, so this also completes a half-made one.
venv:
	@[ -e $(BIN)/activate ] || $(PYTHON) $(IS_SUPPORTED) \
		|| $(call fail,$(PYTHON) is not Python 3.11 to 3.14; name one with PYTHON=python3.12)
	@[ -e $(BIN)/activate ] || $(PYTHON) -m venv .venv || $(call delete,could not complete .venv)
	@$(BIN)/python $(IS_SUPPORTED) || $(call delete,the Python of .venv is too old or too new or gone)
	@[ "$(origin PYTHON)" != "command line" ] \
		|| [ "$$($(PYTHON) $(VERSION))" = "$$($(BIN)/python $(VERSION))" ] \
		|| $(call delete,.venv is from another Python than $(PYTHON))
	@[ ! -s .venv/installed ] || [ "$$(cat .venv/installed)" = $(PLACE) ] \
		|| $(call delete,.venv was made in another folder)

install: .venv/installed
	@$(BIN)/python -c 'import setproctitle' 2> /dev/null || $(call delete,.venv has lost its packages)

.venv/installed: pyproject.toml constraints.txt | venv
	@$(BIN)/python -m pip --version > /dev/null 2>&1 || $(BIN)/python -m ensurepip
	$(if $(TORCH_INDEX),$(PIP) --index-url '$(TORCH_INDEX)' torch)
	$(PIP) --editable '.[dev]'
	echo $(PLACE) > $@

demo: install
	mkdir -p demo
	printf '%s\n' '--clamp total --norm {88,82} --eps {1e-8,1e-16}' > demo/queue.txt
	./width_worker.sh demo/queue.txt --log_dir demo/logs
	$(BIN)/python fig_curves.py demo/logs/total88_lr0.001_T1_seed0_wd0.csv \
		demo/logs/total88_lr0.001_T1_seed0_wd0_eps1e-16.csv \
		--labels 'eps 1e-8, the default' 'eps 1e-16' --columns test_acc step_share --out_dir demo
	$(BIN)/python ngpt_train.py --width 32 --depth 2 --context 64 --epochs 60 --log_dir demo/ngpt
	@printf '\n%s\n' 'A very small nGPT, trained for a few seconds, goes on from a prompt:'
	@$(BIN)/python ngpt_sample.py demo/ngpt/ngpt_w32_d2_seed0_context64_epochs60.weights.pt \
		--prompt 'It is a truth' --temperature 0.7 --length 160
	@printf '\n%s\n' "The steps, T, that an MLP took to grok (to generalise), by its weight norm and Adam's eps:"
	@$(BIN)/python fig_sweep.py --log_dir demo/logs --x norm --by eps --out_dir demo 2> demo/notes.txt
	@printf '\n%s\n%s\n' 'At a norm of 88, the usual eps slows it. demo/fig_curves.png shows those two runs.' \
		'To ask a question of your own, run ". .venv/bin/activate" and start at docs/tutorial.md.'

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

# Without AVX, the kernels use the narrow vectors that AVX2 and Arm get too.
ship: install
	NUMBA_CPU_NAME=generic $(BIN)/pytest -q -m kernels
	$(BIN)/python tests/ship.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/shellcheck width_worker.sh .ci/*

results: install
	$(BIN)/python width_summarize.py
	$(BIN)/python fig_width_knee.py
	$(BIN)/python width_reproduction.py
	$(BIN)/python knee_controls.py --report_only
	$(BIN)/python fig_curves.py logs/knee_controls/law/total100_lr0.001_T1_seed0_wd0.csv \
		logs/knee_controls/law/total100_lr0.001_T1_seed0_wd0_eps1e-16.csv \
		--labels 'eps 1e-8, the default' 'eps 1e-16' \
		--columns test_acc step_share --out_dir results/knee_controls/law
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_alignment --out_dir results/anchor/alignment
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_val_loss --out_dir results/anchor/loss
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_val_loss_removed --out_dir results/anchor/removed
	$(BIN)/python fig_sweep.py --log_dir logs/colours --x anchor --y final_margin --out_dir results/colours
	$(call report,results/canonical_eps/constant,fig_sweep.py $(CANONICAL) --where eps_after=none --versus eps=1e-8)
	$(call report,results/canonical_eps/switch,fig_sweep.py $(CANONICAL) $(SWITCHED) --versus eps_switch_step=none --within eps)
	$(BIN)/python fig_curves.py $(CONSTANT_SEED0) --by eps \
		--columns test_acc train_loss fourier_gini norm_total --out_dir results/canonical_eps
	$(call report,results/race,tune.py $(RACE) --report_only --columns test_acc $(RACE_NAMES))
	$(call report,results/race/mul,fig_sweep.py --log_dir logs/race/mul $(PAIRED) $(METHOD_NAMES))
	$(call table,results/race/quick.md,fig_sweep.py --log_dir logs/race/quick --x method)
	$(call report,results/race/untuned,fig_sweep.py --log_dir logs/race/untuned --x wd --by method --map)
	$(call report,results/race/batches,fig_sweep.py --log_dir logs/race/batches --where ratio=1 $(PAIRED))
	$(call report,results/race/batches/muon,fig_sweep.py --log_dir logs/race/batches $(MUON_AT_ITS_RATE) $(PAIRED))
	NORMLAB_CORPUS= $(BIN)/python ngpt_grid.py --report_only
	NORMLAB_CORPUS= $(BIN)/python ngpt_controls.py --report_only
	export NORMLAB_CORPUS=; $(call report,results/ngpt_tuned,tune.py $(NGPT_TUNED))
	export NORMLAB_CORPUS=; $(call table,results/ngpt_tuned/versus_wide_gpt.md,tune.py $(NGPT_TUNED) $(VERSUS_WIDE_GPT))
	export NORMLAB_CORPUS=; $(call table,results/ngpt_tuned/versus_simple.md,tune.py $(NGPT_TUNED) --versus arch=simple)

bench: install
	$(PIP) --editable '.[bench]'
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.own_script
	$(BIN)/python -m benchmarks.fingerprints
	$(BIN)/python -m benchmarks.tuning
