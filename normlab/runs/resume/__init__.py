"""Stopping and resuming: a stopped run ends with an unbroken run's log, or says why it cannot.

A checkpoint holds only the **parts**, which are the objects that the user gives to `run.steps`. The
loop may depend on something else too, such as a forgotten counter. So a resume is tested: it
repeats the **stretch** of training that followed the checkpoint, and must come to the same result.

Read `checkpoint.py` first. It decides when to save, and whether a run may go on. It uses the rest.

| saving           | answers                                                                  |
|------------------|--------------------------------------------------------------------------|
| `parts.py`       | What does a checkpoint hold, and how is all that put back?               |
| `state.py`       | What is the state of one part, and how is it put back in place?          |
| `belongings.py`  | What belongs to the parts, and so is saved without being named?          |
| `randomness.py`  | What is the state of the global random generators?                       |
| `older.py`       | What do the checkpoints of earlier releases mean?                        |

| testing a resume | answers                                                                  |
|------------------|--------------------------------------------------------------------------|
| `proof.py`       | Has the stretch logged the same rows, and left the parts the same?       |
| `watch.py`       | Which other variables has the loop changed, and has a resume lost one?   |
| `frames.py`      | Which calls of the user's are running the loop?                          |
| `reach.py`       | Which variables can those calls reach?                                   |
| `saved.py`       | Which of them does a checkpoint hold anyway?                             |
| `fingerprint.py` | What does one variable hold? `contents.py` knows the special types       |
| `temporaries.py` | Which locals are sure to be set again before they are read?              |
| `clocks.py`      | Which values are timings, and so differ between any two runs?            |
| `objects.py`     | Is an object's class the user's, and what are its attributes?            |
"""
