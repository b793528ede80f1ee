import math
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist

from bench.reporting.drawing import POINTS, Panels, fit, name_rows, over_seeds, plot
from bench.reporting.geometry_charts import by_layer
from bench.reporting.style import inline_svg, is_plain_svg, nth_look, render, styled
from bench.reporting.table import Column, Table
from bench.reporting.wording import number

NAMES = ["<b>&", "a_b%", "$x$", "_hidden", r"$\oops{$", "[y]--*#~^|"]


def pdf_text(content):
    if not shutil.which("pdftotext"):
        pytest.skip("there is no pdftotext on PATH")
    return subprocess.run(["pdftotext", "-", "-"], input=content, capture_output=True, check=True).stdout.decode()


def fitted(values, scale):
    axes = Panels().add("")
    plot(axes, range(len(values)), values, POINTS)
    fit(axes, "y", scale)
    return axes


def ticks(axes):
    return dict(zip((label.get_text() for label in axes.get_yticklabels()), axes.get_yticks(), strict=True))


@given(st.lists(st.floats(0, 1e300) | st.sampled_from([0, math.inf]), min_size=1), st.sampled_from(["log", "linear"]))
def test_every_value_lies_on_its_axis_in_order(values, scale):
    axes = fitted(sorted(values), scale)
    places, (low, high) = axes.lines[0].get_ydata(), axes.get_ylim()
    assert ((places >= low) & (places <= high)).all()
    assert (np.diff(places) >= 0).all()


@pytest.mark.parametrize("ends", [(1, 1), (0.99, 1.01), (0.6, 4), (0.03, 7), (0.002, 900), (20, 3000), (-3, 5)])
def test_a_tick_stands_where_its_number_lies(ends):
    axes = fitted(ends, "log")
    assert 3 <= len(found := ticks(axes)) <= 8
    assert [float(text.replace(",", "")) for text in found] == pytest.approx(list(found.values()))
    assert (axes.get_yscale(), *axes.lines[0].get_ydata()) == ("log" if min(ends) > 0 else "linear", *ends)


def test_a_band_is_the_median_and_range_of_the_seeds_that_measured_a_step():
    axes = Panels().add("")
    over_seeds(axes, [5, 0, 5, 0, 0, 5, 9], [4, 3, 2, 1, 8, math.nan, math.nan], nth_look(0))
    assert axes.lines[0].get_xydata().tolist() == [[0, 3], [5, 3]]
    assert set(map(tuple, axes.patches[0].get_xy())) == {(0, 1), (0, 8), (5, 2), (5, 4)}


@pytest.mark.parametrize("pattern", ["blocks.{}.attention.weight", "{}.weight", "w{}"])
def test_many_layers_are_merged_and_none_is_lost(pattern):
    layers = pd.DataFrame({"step": 0, "parameter": map(pattern.format, range(40)), "size": 1, "sigma": range(40)})
    by_layer(panels := Panels(), layers)
    (axes,) = panels.figure.axes
    assert len(axes.get_yticks()) == 12
    assert axes.lines[0].get_xdata()[0] == pytest.approx((0 + 1 + 2 + 3) / 780)
    assert axes.lines[0].get_xdata().sum() == pytest.approx(1)


@styled()
def named(names, count=1):
    panels = Panels()
    for _ in range(count):
        axes = panels.add("title", own_legend=True)
        for row, name in enumerate(names):
            plot(axes, 1, row, nth_look(row), name, note=name)
        fit(axes, "x", "log", "label")
        name_rows(axes, names)
    return panels.arranged("heading")


def test_names_stay_text_in_a_pdf():
    words = pdf_text(render(named(NAMES), "pdf")).replace("\u200b", "").split()
    assert [words.count(name) for name in NAMES] == [2] * len(NAMES)


@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_stay_text_in_the_page():
    names = [*NAMES, "</svg>", 'id="1.23456"', "中文"]
    svg = inline_svg(named([*names, "bell\a"]), "f")
    texts = [(element.tag, (element.text or "").lstrip("\u200b")) for element in ElementTree.fromstring(svg).iter()]
    assert [(texts.count(("text", name)), texts.count(("title", name))) for name in names] == [(2, 1)] * len(names)
    assert is_plain_svg(svg)


def test_mathematics_in_a_label_reaches_the_page():
    figure = named(["a"])
    figure.axes[0].set_xlabel("$7^{9}$")
    assert {"7", "9"} <= set(ElementTree.fromstring(inline_svg(figure, "f")).itertext())


def test_long_and_many_names_stay_within_the_figure_and_clear_of_the_panels():
    figure = named([f"optimizer {number} " + "with a long name " * (number % 5) for number in range(9)], count=4)
    with styled():
        figure.draw_without_rendering()
        boxes = [part.get_tightbbox() for part in (*figure.axes, *figure.legends, *figure.texts)]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)


def test_the_users_matplotlib_settings_neither_enter_nor_change():
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        with styled():
            assert not matplotlib.rcParams["text.usetex"]
        assert matplotlib.rcParams["font.size"] == 30


@pytest.mark.parametrize(
    "vision",
    [  # projections of linear RGB
        [[0.11238, 0.88762, 0], [0.11238, 0.88762, 0], [0.00401, -0.00401, 1]],
        [[0.29275, 0.70725, 0], [0.29275, 0.70725, 0], [-0.02234, 0.02234, 1]],
        [[1.255528, -0.076749, -0.178779], [-0.078411, 0.930809, 0.147602], [0.004733, 0.691367, 0.3039]],
    ],
    ids=["protanopia", "deuteranopia", "tritanopia"],
)
def test_colour_blind_readers_can_tell_the_colours_apart(vision):
    def least_distance(colours):
        """In CIELAB, where about 2 is just noticeable."""
        seen = (np.array([to_rgb(colour) for colour in colours]) ** 2.2 @ np.transpose(vision)).clip(0)
        xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
        x, y, z = np.cbrt((xyz @ seen.T / xyz.sum(1, keepdims=True)).clip(0.008856))
        return pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min()

    assert least_distance(matplotlib.color_sequences["tab20"][:14]) < 15
    assert least_distance([nth_look(index)["color"] for index in range(14)]) > 15


def test_looks_differ_even_without_their_colours():
    looks = [nth_look(index) for index in range(28)]
    assert len({(look["marker"], look["linestyle"]) for look in looks}) == 28
    assert len({(look["marker"], look.get("markerfacecolor"), look.get("fillstyle")) for look in looks}) == 28


def test_latex_prints_names_as_they_are(reported, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("there is no pdflatex on PATH")
    table = Table("names", "100%\nsure", [Column("name", "φ̃(L)", "text")], [{"name": name} for name in NAMES * 8])
    body = table.latex() + "\n\n".join(path.read_text(encoding="utf-8") for path in reported.glob("tables/*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}\textwidth=6.5in\parindent=0pt\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}", encoding="utf-8")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, input=b"", capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")[-1000:]
    assert b"Overfull \\hbox" not in done.stdout
    assert {"<b>&", "$x$"} <= set(pdf_text((tmp_path / "paper.pdf").read_bytes()).split())


def test_numbers_keep_three_figures():
    values = [1, 0.98, 123.4, 999.6, 23456, 1.234e-7, 3e12, 0, math.inf, math.nan]
    assert " ".join(map(number, values)) == "1.00 0.980 123 1,000 23,456 1.23e-7 3.00e+12 0 ∞ –"
