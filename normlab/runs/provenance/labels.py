"""A run's label is its `code` in a report. Runs with different labels are never averaged.

A label is the version of the run's code, such as `v1a2b3c4d5e`. Versions that --same_code has
joined share the latest one's label. If a file that the run read was edited before a later run of
the same code, a hash follows, as in `v1a2b3c4d5e+6f7a8b`.
"""

import hashlib
from collections.abc import Sequence

from normlab.runs.files import Record
from normlab.runs.provenance.code import UNEDITED
from normlab.runs.provenance.versions import Joins, same_as


def labels_of(runs: Sequence[tuple[str, Record, Joins]]) -> list[str]:
    """A label for each run, from its script, its record and its folder's joins."""
    # The script and name of each file that some run has read without writing it first.
    true_inputs: set[tuple[str, str]] = set()
    for script, record, _ in runs:
        true_inputs.update((script, name) for name in record.get("inputs", {}))

    labels = [""] * len(runs)
    latest_read: dict[tuple[str, str, str], str] = {}  # a file's version, by script, code and name
    latest_first = sorted(range(len(runs)), key=lambda n: -runs[n][1].get("began", 0))
    for number in latest_first:
        script, record, joined = runs[number]
        code = _latest_of_same(script, record["code"], joined)
        outdated = []
        for name, recorded in (record.get("inputs", {}) | record.get("read_back", {})).items():
            if (script, name) not in true_inputs:
                continue
            version = _latest_of_same(script, f"{name}={recorded}", joined)
            if (script, code, name) not in latest_read:  # so no later run has read the file
                latest_read[script, code, name] = version
            elif version != latest_read[script, code, name]:
                outdated.append(version)
        labels[number] = code
        if outdated:
            labels[number] += "+" + hashlib.sha256(ascii(outdated).encode()).hexdigest()[:6]
    return labels


def _latest_of_same(script: str, version: str, joined: Joins) -> str:
    same = same_as(script, version, joined)
    if UNEDITED in same:
        return UNEDITED
    later = [now for owner, now, _ in joined if owner == script and now in same]
    return later[-1] if later else version
