"""What made a run: its code, its inputs, and the versions of both in a log folder.

The rule for files: a change to a file that a run read is an edit, unless a run of this study made
that change. A study is the runs of one script in one log folder.

    code.py      the source that makes a run, and its version
    inputs.py    the other files that a run reads, and their versions, for its record
    ledger.py    what a study last saw of each of those files, and which version that was
    claims.py    which files a study's processes may be writing, until the ledger knows of it
    writers.py   this process as one of those: it makes claims, and settles them as it ends
    versions.py  compares a record with today's code and inputs, and keeps each --same_code
"""
