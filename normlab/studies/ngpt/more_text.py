"""Is the limit of the loss the model's, or the novel's? All of Austen, beside the one novel."""

import pandas as pd

from normlab.ngpt.text import datasets
from normlab.studies import figures
from normlab.studies.ngpt import reports
from normlab.studies.runner import Report
from normlab.support.tables import Row


def report(runs: pd.DataFrame) -> Report:
    names = {
        datasets.NOVEL[False].sha256: "one novel",
        datasets.NAMED["austen"].sha256: "six novels",
    }
    texts = runs["text_sha256"].map(names)
    page: list[str | list[Row]] = ["Both texts hold out the last fifth of Pride and Prejudice."]
    for text, own in runs.groupby(texts):
        page += [f"## On {text}", reports.run_table(own)]
    figure = figures.curves(runs, reports.BOTH_LOSSES, runs["size"], titles=texts, skip=0.25)
    return Report(runs, page, {"figure": figure})
