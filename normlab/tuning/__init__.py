"""The parts of `tune.py`, which answers whether a method beats a tuned baseline.

A **contender** is one expansion of a queue line, with ranges to tune. It gets several independent
**searches**. A search runs **trials**, each at one **point** of the ranges, and picks a **winner**,
which then runs on **fresh seeds**. A **proposal** is any one of those runs, once it is planned.

A **study** is all of that, in one log folder. Its **objective** is the outcome that chooses the
winners. By default that is **T**, the steps that a run took to reach its goal. In the comparison,
an **arm** is one contender's fresh runs.

| running a study | answers                                                                |
|-----------------|------------------------------------------------------------------------|
| `ranges.py`     | What may a flag be tuned over?                                         |
| `contenders.py` | Which contenders does the queue hold?                                  |
| `search.py`     | Given a search's trials so far, where next, and which point has won?   |
| `proposals.py`  | Which runs have been proposed? It keeps them in `proposals.txt`        |
| `results.py`    | What has become of each proposed run?                                  |
| `study.py`      | Which runs count, which are due, and has a whole contender failed?     |
| `checks.py`     | Is the objective mistyped, or has it changed?                          |

| reporting on it | answers                                                                |
|-----------------|------------------------------------------------------------------------|
| `naming.py`     | What is each contender called, and which is the baseline?              |
| `verdicts.py`   | How does each compare with the baseline?                               |
| `findings.py`   | What has the study found, all told?                                    |
| `report.py`     | Which tables and files show that? See `tables`, `latex` and `figures`  |
"""
