PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint results bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	mkdir -p demo
	printf '%s\n' '--clamp total --norm {88,82} --eps {1e-8,1e-16}' '--clamp none --steps 8000' > demo/queue.txt
	./width_worker.sh demo/queue.txt --log_dir demo/logs
	$(BIN)/python width_summarize.py --log_dir demo/logs --out_dir demo
	$(BIN)/python fig_width_knee.py --out_dir demo
	$(BIN)/python ngpt_train.py --width 32 --depth 2 --context 64 --epochs 60 --log_dir demo/ngpt
	$(BIN)/python ngpt_sample.py demo/ngpt/ngpt_w32_d2_seed0_context64_epochs60.weights.pt \
		--prompt 'It is a truth' --temperature 0.7 --length 200

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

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
	$(BIN)/python fig_curves.py logs/knee_controls/law/total100_*.csv \
		--columns test_acc step_share --out_dir results/knee_controls/law
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_alignment --out_dir results/anchor/alignment
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_val_loss --out_dir results/anchor/loss
	$(BIN)/python fig_sweep.py --log_dir logs/anchor --y final_val_loss_removed --out_dir results/anchor/removed
	NORMLAB_CORPUS= $(BIN)/python ngpt_grid.py --report_only
	NORMLAB_CORPUS= $(BIN)/python ngpt_controls.py --report_only
	NORMLAB_CORPUS= $(BIN)/python ngpt_controls.py --report_only --studies text yardstick

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.scaling
