import io
import math
import shutil
import subprocess

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from PIL import Image
from scipy.spatial.distance import pdist

from bench.reporting.chart import Axis, Chart, Look, Plate, Series, nth_look, over_seeds
from bench.reporting.document import Drawn
from bench.reporting.geometry_charts import by_layer
from bench.reporting.scale import Scale
from bench.reporting.style import PALETTE, literal, render, styled
from bench.reporting.table import Column, Table
from bench.reporting.wording import number

NAMES = ["<b>&", "a_b%", "$x$", "_hidden", r"$\oops{$", "[y]--*#~^|"]


def pdf_text(content):
    if not shutil.which("pdftotext"):
        pytest.skip("there is no pdftotext on PATH")
    return subprocess.run(["pdftotext", "-", "-"], input=content, capture_output=True, check=True).stdout.decode()


@given(st.lists(st.floats(0, 1e300) | st.sampled_from([0, math.inf]), min_size=1), st.sampled_from(["log", "linear"]))
def test_every_value_lies_on_its_axis_in_order(values, kind):
    scale = Scale(Axis(scale=kind), [values], [], 10, 200)
    places = scale(sorted(values))
    assert ((places >= 10) & (places <= 200)).all()
    assert (np.diff(places) >= 0).all()


@pytest.mark.parametrize("ends", [(1, 1), (0.99, 1.01), (0.6, 4), (0.03, 7), (0.002, 900), (20, 3000)])
def test_a_tick_stands_where_its_number_lies(ends):
    scale = Scale(Axis(scale="log"), [ends], [], 0, 100)
    places, texts = zip(*scale.ticks(), strict=True)
    logs = np.log([float(text.replace(",", "")) for text in texts])
    assert 3 <= len(texts) <= 8
    np.testing.assert_allclose(np.polyval(np.polyfit(logs, places, 1), np.log(ends)), scale(ends))


def test_a_band_is_the_median_and_range_of_the_seeds_that_measured_a_step():
    series = over_seeds([5, 0, 5, 0, 0, 5, 9], [4, 3, 2, 1, 8, math.nan, math.nan], Look())
    assert np.array([series.x, series.y, *series.bounds]).tolist() == [[0, 5], [3, 3], [1, 2], [8, 4]]


def test_a_painted_point_lies_where_the_page_puts_it():
    red, blue = (Look(colour, "s", 0, size=8) for colour in ("#ff0000", "#0000ff"))
    chart = Chart("", Axis(), Axis(), [Series([0], [0], red), Series([1], [1], blue)])
    drawn = Drawn.of(Plate("", "", [chart]))
    pixels = np.array(Image.open(io.BytesIO(render(drawn.figure(), "png"))).convert("RGB"))
    low, high = (np.argwhere((pixels == colour).all(-1)).mean(0)[::-1] for colour in ([255, 0, 0], [0, 0, 255]))
    first, second = (marks.points[0] for marks in drawn.scenes[0].marks)
    assert high[0] > low[0]
    assert high[1] < low[1]
    np.testing.assert_allclose(high - low, (second - first) * 160 / 120, atol=1.5)


@pytest.mark.parametrize("pattern", ["blocks.{}.attention.weight", "{}.weight", "w{}"])
def test_many_layers_are_merged_and_none_is_lost(pattern):
    layers = pd.DataFrame({"step": 0, "parameter": map(pattern.format, range(40)), "size": 1, "sigma": range(40)})
    chart = by_layer(layers)
    assert len(chart.y.names) == 12
    assert chart.series[0].x[0] == pytest.approx((0 + 1 + 2 + 3) / 780)
    assert sum(chart.series[0].x) == pytest.approx(1)


def test_names_stay_text_in_a_chart():
    series = [Series([1], [index], nth_look(index), name) for index, name in enumerate(NAMES)]
    drawn = Drawn.of(Plate("", "", [Chart("", Axis(), Axis(names=NAMES), series)]))
    words = pdf_text(render(drawn.figure(), "pdf")).split()
    assert [words.count(name) for name in NAMES] == [2] * len(NAMES)


def test_literal_names_stay_text_in_a_matplotlib_legend():
    with styled():
        axes = Figure().subplots()
        for name in NAMES:
            axes.plot([], label=literal(name))
        axes.legend()
    assert set(NAMES) <= set(pdf_text(render(axes.figure, "pdf")).replace("\u200b", "").split())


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
    ],
    ids=["protanopia", "deuteranopia"],
)
def test_colour_blind_readers_can_tell_the_colours_apart(vision):
    def least_distance(colours):
        """In CIELAB, where about 2 is just noticeable."""
        seen = (np.array([to_rgb(colour) for colour in colours]) ** 2.2 @ np.transpose(vision)).clip(0)
        xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
        x, y, z = np.cbrt((xyz @ seen.T / xyz.sum(1, keepdims=True)).clip(0.008856))
        return pdist(np.column_stack([116 * y, 500 * (x - y), 200 * (y - z)])).min()

    assert least_distance(matplotlib.color_sequences["tab10"][:7]) < 15 < least_distance(PALETTE)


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
