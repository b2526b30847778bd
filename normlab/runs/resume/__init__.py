"""Stopping and resuming. Read `checkpoint.py` first, and then these as it uses them.

| file             | answers                                                                  |
|------------------|--------------------------------------------------------------------------|
| `checkpoint.py`  | When is a checkpoint saved, and may the run go on from it?               |
| `parts.py`       | What does a checkpoint hold, and how is that put back?                   |
| `proof.py`       | Has a resume repeated the rows and the parts of the run that it follows? |
| `watch.py`       | Which other variables has the loop changed, and has a resume lost one?   |
| `reach.py`       | Which variables can the loop reach?                                      |
| `fingerprint.py` | What does one variable hold?                                             |
| `temporaries.py` | Which locals are sure to be set again before they are read?              |
| `clocks.py`      | Which values are timings, and so differ between any two runs?            |
| `objects.py`     | Whose is an object, and what are its attributes?                         |
| `older.py`       | What do the checkpoints of earlier releases mean?                        |
"""
