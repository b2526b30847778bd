"""What has this process loaded, read and written? An audit hook sees it as it happens.

This folder observes, and the folder above judges. To see all, it wraps one function of
`torch.save` and deletes stale .pyc files. `import normlab` imports it, so nothing here may import a
slow library.

A **helper** is a child process that works for a run, as a `DataLoader`'s workers do. What it opens
counts as opened by its parent.

| file           | answers                                                               |
|----------------|-----------------------------------------------------------------------|
| `hook.py`      | Which of Python's audit events matter, and who is told of each?       |
| `sources.py`   | What was the source of each module and notebook cell when it ran?     |
| `opens.py`     | Which of the user's files were opened, in a run or by which code?     |
| `activity.py`  | How are those reads and writes kept, in a bounded space?              |
| `journal.py`   | How does a helper report its reads and writes to its parent?          |
| `sights.py`    | What did a file hold at one moment?                                   |
| `listings.py`  | What stands for files that are too many to follow one by one?         |
| `libraries.py` | Is a file the user's, or does it belong to Python or to a library?    |
"""
