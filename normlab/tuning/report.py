"""Print a study's tables, and write its files."""

from normlab.reports import effect_report, plot
from normlab.reports.names import Names
from normlab.reports.output import Output
from normlab.support.tables import render
from normlab.tuning import figures, latex, tables
from normlab.tuning.findings import Findings
from normlab.tuning.study import Study

_OPTIONAL = ["tune.*", "tune_curves.*", "tune_searches.*", "tune_ranges.*", "tune_budget.*"]


def show(findings: Findings, names: Names, table_format: str) -> None:
    if table_format.startswith("latex"):
        text = latex.table(findings, names, booktabs=table_format == "latex_booktabs").rstrip()
    else:
        text = "\n\n".join(render(rows, table_format) for rows in tables.printed(findings, names))
    print(text, flush=True)


def write(
    study: Study,
    findings: Findings,
    names: Names,
    output: Output,
    columns: tuple[str, ...],
    figure_format: plot.Format,
) -> None:
    output.write_csv("tune.csv", tables.by_contender(findings))
    output.write_text("tune.tex", latex.table(findings, names))
    output.write_text("winners.txt", tables.winners_queue(study, findings.labels))
    if len(findings.tuned) > 1:
        output.save(effect_report.draw(findings.comparisons[0], names), "tune", figure_format)
    if curves := figures.winners_curves(findings, columns, names):
        output.save(curves, "tune_curves", figure_format)
    if len(findings.trials):
        output.write_csv("tune_searches.csv", tables.by_search(findings))
        output.save(figures.sensitivity(findings, names), "tune_ranges", figure_format)
        output.save(figures.best_so_far(findings, names), "tune_budget", figure_format)
    output.set_aside(_OPTIONAL, even_if_ours=False)  # those left by another study
