"""The paper's table, and the LaTeX around it."""

import math
import re
import shutil
import statistics
import subprocess

import pandas as pd
import pytest

from bench.reporting.latex import escaped
from bench.reporting.results_table import decimals, results_table
from bench.results.files import write_csv
from tests.made_up import made_up_study

TWO = {"digits_mlp": "image", "pydoc_gpt": "language"}
AWKWARD = ["a_b & 50% #1", "=Zoë's β₂", "[x]*~^\\{$", "Żółć ę 中 Ж"]


def cells(table):
    return {
        (name, column.name): cell
        for column in table.columns
        for name, cell in zip(table.optimizers, column.cells, strict=True)
    }


def compiled(folder, body, packages="booktabs"):
    """The text of a two-column paper."""
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex on PATH")
    opening = rf"\documentclass[twocolumn]{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (folder / "paper.tex").write_text(f"{opening}\n{body}\n\\end{{document}}", encoding="utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=folder, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-1000:]
    assert not re.search(rb"Overfull|too large", done.stdout)
    return subprocess.run(["pdftotext", "-layout", "paper.pdf", "-"], cwd=folder, capture_output=True).stdout.decode()


def test_a_cell_is_the_mean_and_spread_of_its_seeds_and_the_best_is_bold(tmp_path):
    study = made_up_study(tmp_path, workloads=TWO)
    table = results_table(study)
    found = cells(table)
    for name, column, scale, best in (("digits_mlp", "test_accuracy", 100, max), ("pydoc_gpt", "test_loss", 1, min)):
        runs = dict(list(study.outcomes[study.outcomes["workload"] == name].groupby("optimizer")[column]))
        for optimizer, values in runs.items():
            cell = found[optimizer, name]
            rounding = 0.5001 * 10 ** -len(cell.value.partition(".")[2])
            assert float(cell.value) == pytest.approx(scale * statistics.mean(values), abs=rounding)
            assert float(cell.spread) == pytest.approx(scale * statistics.stdev(values), abs=rounding)
            assert rounding < float(cell.spread)
        order = sorted(runs, key=lambda optimizer: runs[optimizer].mean(), reverse=best is max)
        assert (found[order[0], name].bold, found[order[-1], name].bold) == (True, False)
    assert [column.measure for column in table.columns] == ["test acc. (%) ↑", "test loss ↓", "rank ↓"]
    assert list(table.optimizers) == study.ranking["optimizer"].tolist()
    assert "Each optimizer had 16 trials of quasi-random search" in table.caption
    assert "over 5 seeds" in table.caption


@pytest.mark.parametrize(
    ("mean", "spread", "places"), [(95, 0.4, 1), (95, 0.12, 2), (2.3, 0.05, 2), (900, 40, 0), (1, 1e-12, 4), (1, 0, 3)]
)
def test_the_digits_suit_the_spread(mean, spread, places):
    assert decimals([mean], [spread]) == places


def test_edges_divergence_failure_and_unequal_budgets_are_marked_and_explained(tmp_path):
    def edit(condition, optimizer, record):
        choice = record["choices"]["validation"]
        choice.update(edge="", edges="optim.weight_decay high" * (optimizer == "adam"))
        if optimizer == "soap":
            choice.update(runs=[], lr=None)
        if optimizer == "huge":
            for run in choice["runs"]:
                run["rows"][-1]["test/loss"] *= 1e12

    trials = {"sgd": 9, "adam": 26, "soap": 7, "lion": 9, "muon": 9, "huge": 9}
    options = {"failed": ["muon"], "diverged": ["lion"], "gradients": {"adam": 2}, "edit": edit}
    table = results_table(made_up_study(tmp_path, optimizers=list(trials), workloads=TWO, trials=trials, **options))
    found = {name: cell for (name, column), cell in cells(table).items() if column == "pydoc_gpt"}
    assert {name: cell.marks for name, cell in found.items() if cell.marks} == {"adam": "†", "lion": "‡"}
    assert (found["soap"].text, found["muon"].text) == ("diverged", "failed")
    assert re.fullmatch(r"\d\.\d\de11 ± \de\d+", found["huge"].text)
    for words in ("are unequal", "adam had 26 and soap 7", "† A chosen", "‡ A seed", "Failed", "adam takes 2 gradient"):
        assert words in table.caption


def test_the_csv_has_plain_numbers_and_no_formula(tmp_path):
    study = made_up_study(tmp_path, optimizers=AWKWARD, workloads={"=1+1": "image"}, failed=AWKWARD[2:3])
    write_csv(tmp_path / "results.csv", results_table(study).records("mean"))
    table = pd.read_csv(tmp_path / "results.csv", index_col="optimizer")
    assert list(table) == ["'=1+1 / plain"]
    means = study.outcomes.groupby("optimizer")["test_accuracy"].mean()
    assert table.loc[f"'{AWKWARD[1]}"].item() == pytest.approx(means[AWKWARD[1]])
    assert math.isnan(table.loc[AWKWARD[2]].item())


def test_awkward_names_compile_with_or_without_a_float_of_ones_own(tmp_path):
    study = made_up_study(tmp_path, optimizers=AWKWARD, workloads={"100% a_b": "image"}, checkpoints=2)
    (tmp_path / "results.tex").write_text(results_table(study).latex(), encoding="utf-8")
    text = compiled(tmp_path, r"\input{results}\begin{table}\input{results}\caption{Mine}\end{table}")
    assert [text.count(words) for words in ("& 50% #1", "[U+4E2D]", "Results at the last", "Mine")] == [2, 2, 1, 1]


def test_every_letter_compiles(tmp_path):
    letters = [chr(code) for codes in (range(0x500), range(0x2000, 0x2030), [0x1F600]) for code in codes]
    assert "é" in escaped("e\N{COMBINING ACUTE ACCENT}")
    compiled(tmp_path, "\\raggedright " + "\n".join(map(escaped, letters)))


def test_68_conditions_continue_over_several_tables_that_each_fit(tmp_path):
    sweeps = {"net": {"batch_size": list(range(1, 69))}}
    options = {"sweeps": sweeps, "trials": 2, "seeds": 2, "checkpoints": 1}
    table = results_table(made_up_study(tmp_path, optimizers="abc", workloads={"net": "image"}, **options))
    (tmp_path / "results.tex").write_text(table.latex(), encoding="utf-8")
    text = compiled(tmp_path, r"\input{results}", "booktabs,graphicx")
    assert len(re.findall(r"size=\d+", text)) == 68
    assert "continued" in text
