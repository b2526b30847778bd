"""What made a run? Its code and its inputs, so that after an edit no old run passes for a new one.

A run's record holds a **version** of its code, and one of each of its **inputs**, which are the
other files that it read. Before a run is skipped or resumed, those are compared with today's.

For code, any change of meaning is an edit. For an input, a change is an edit unless a run of the
same **study** made it. A study is the runs of one script in one log folder. So runs may fill a
cache or share a `best.json`, and only the user's own changes count.

To tell the two apart, an audit hook sees each file that a process opens for writing, and the
process then **claims** that file. A change that was made while a claim held is the study's, and any
other is the user's. The **ledger** remembers the outcome once the claim has ended. Where a run uses
hundreds of files, a **listing** such as `data/**/*.png` stands for them, and is treated as one.

`runs/execute.py` calls `code.of_this_process` and `writers.enter_study`. Through `standing.py` it
calls `edits.check` before it skips or resumes a run, and it puts `Inputs` around the training. Read
the files in this order.

| file           | answers                                                                     |
|----------------|-----------------------------------------------------------------------------|
| `edits.py`     | Has the code or an input been edited since this record was written?         |
| `code.py`      | Which source files make a run, and what is their version?                   |
| `versions.py`  | Which versions has a log folder seen, and which count as the same?          |
| `same_code.py` | Which two versions does --same_code declare to be the same?                 |
| `labels.py`    | Under which name do reports group a run's code and inputs?                  |
| `inputs.py`    | Which files has this run read, and at which versions?                       |
| `ledger.py`    | Is the change to an input an edit? It keeps what the study last saw of each |
| `claims.py`    | Which files may the study's processes have written, and when?               |
| `writers.py`   | When does this process claim a file, and when does it tell the ledger?      |

`code.py` reads source with the help of `syntax.py`, `imports.py` and `notebooks.py`. The audit
hook, and what it has seen, are in `observing/`.
"""
