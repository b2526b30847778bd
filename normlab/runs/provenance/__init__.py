"""What made a run? Its code and its inputs, so that after an edit no old run passes for a new one.

A run's record holds a **version** of its code, and one of each of its **inputs**, which are the
other files that it read. Before a run is skipped or resumed, those are compared with today's.

For code, any change of meaning is an edit. For an input, a change is an edit unless a run of the
same **study** made it. A study is the runs of one script in one log folder. So runs may fill a
cache or share a `best.json`, and only the user's own changes count.

Read the files in this order.

| file           | answers                                                                     |
|----------------|-----------------------------------------------------------------------------|
| `edits.py`     | Has the code or an input been edited since this record was written?         |
| `code.py`      | Which source files make a run, and what is their version?                   |
| `versions.py`  | Which versions has a log folder seen, and which count as the same?          |
| `same_code.py` | Which two versions does --same_code declare to be the same?                 |
| `inputs.py`    | Which files has this run read, and at which versions?                       |
| `ledger.py`    | Is the change to an input an edit? It keeps what the study last saw of each |
| `claims.py`    | Which files may the study's live processes be writing?                      |
| `writers.py`   | When does this process claim a file, and when does it tell the ledger?      |

`code.py` leans on `syntax.py`, `imports.py` and `notebooks.py`. All of them learn what the process
has really loaded, read and written from `observing/`.
"""
