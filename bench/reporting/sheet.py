"""Paint scenes on a matplotlib Figure, for the PDF and PNG files."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from bench.reporting.chart import Look, Plate
from bench.reporting.scene import Label, Marks, Scene, Stroke, font, outline, shortened, swatch, text_width
from bench.reporting.style import INK, MUTED, UNDATED

PIXELS_PER_INCH = 120
PAD, LINE = 12, 16

Placed = tuple[float, float, Scene]  # left, top, scene


def sheet(plate: Plate, scenes: Sequence[Scene], title: str = "", subtitle: str = "") -> Figure:
    """The plate's scenes in a grid, with their legends."""
    columns = math.ceil(len(scenes) / math.ceil(len(scenes) / 3)) if len(scenes) not in (7, 8) else 4
    pitch = max(scene.width for scene in scenes) + PAD
    width = columns * pitch + PAD
    heading = _heading(title, subtitle, width - 2 * PAD)
    placed: list[Placed] = [(PAD, PAD, heading)]
    top = PAD + heading.height
    for start in range(0, len(scenes), columns):
        for column, (chart, scene) in enumerate(zip(plate.charts[start:], scenes[start:][:columns], strict=False)):
            left, legend = PAD + column * pitch, _legend({} if plate.shared else chart.legend, scene.width)
            placed += [(left, top, scene), (left, top + scene.height, legend)]
        top = max(y + scene.height for _, y, scene in placed) + PAD
    legend = _legend(plate.legend if plate.shared else {}, width - 2 * PAD)
    placed.append((PAD, top - PAD / 2, legend))
    figure = Figure(figsize=(width / PIXELS_PER_INCH, (top + legend.height) / PIXELS_PER_INCH))
    figure.add_artist(Painter(placed))
    return figure


def book(figures: Iterable[Figure]) -> bytes:
    """One PDF with a page for each: embedding the font takes longer than drawing a page."""
    content = io.BytesIO()
    with PdfPages(content, metadata=UNDATED["pdf"]) as pages:
        for figure in figures:
            pages.savefig(figure)
    return content.getvalue()


class Painter(Artist):
    """Hands shapes straight to the renderer. Text never passes through matplotlib's parser of mathematics."""

    def __init__(self, placed: Sequence[Placed]) -> None:
        super().__init__()
        self.placed = placed

    def draw(self, renderer: Any) -> None:
        unit, height = renderer.points_to_pixels(72 / PIXELS_PER_INCH), self.figure.bbox.height
        for left, top, scene in self.placed:
            transform = Affine2D().translate(left, top).scale(unit, -unit).translate(0, height)
            for stroke in scene.strokes:
                _stroke(renderer, stroke, transform)
            for marks in scene.marks:
                _marks(renderer, marks, transform, unit)
            for label in scene.labels:
                _label(renderer, label, (left + label.x) * unit, (top + label.y) * unit, unit, height)


def _pen(renderer: Any, colour: str, width: float, opacity: float = 1.0) -> Any:
    pen = renderer.new_gc()
    pen.set_foreground(to_rgba(colour, opacity), isRGBA=True)
    pen.set_linewidth(_points(width))
    pen.set_snap(False)
    return pen


def _points(pixels: float) -> float:
    return pixels * 72 / PIXELS_PER_INCH


def _stroke(renderer: Any, stroke: Stroke, transform: Affine2D) -> None:
    if not stroke.paths:
        return
    look = stroke.look
    pen = _pen(renderer, look.colour, 0 if stroke.filled else look.width, stroke.opacity)
    pen.set_dashes(0, [_points(length) for length in look.dashes] or None)
    codes = [Path.LINETO if index else Path.MOVETO for points in stroke.paths for index in range(len(points))]
    fill = to_rgba(look.colour, stroke.opacity) if stroke.filled else None
    renderer.draw_path(pen, Path(np.concatenate(stroke.paths), codes), transform, fill)


def _marks(renderer: Any, marks: Marks, transform: Affine2D, unit: float) -> None:
    look = marks.look
    pen, fill = _pen(renderer, look.colour, 1.1), None if look.hollow else to_rgba(look.colour)
    size = Affine2D().scale(look.size * unit)
    renderer.draw_markers(pen, outline(look.marker), size, Path(marks.points), transform, fill)


def _label(renderer: Any, label: Label, x: float, down: float, unit: float, height: float) -> None:
    before = label.anchor and label.anchor * text_width(label.text, label.size, label.bold) * unit
    x, down = (x, down + before) if label.upright else (x - before, down)
    y, face = down if renderer.flipy() else height - down, font(_points(label.size), label.bold)
    renderer.draw_text(_pen(renderer, label.colour, 0), x, y, label.text, face, 90 * label.upright)


def _heading(title: str, subtitle: str, width: float) -> Scene:
    labels = [Label(2, 14, shortened(title, width, 15, True), colour=INK, size=15, bold=True)] if title else []
    labels += [Label(2, 33, shortened(subtitle, width, 11), colour=MUTED, size=11)] if subtitle else []
    return Scene(width, labels[-1].y + LINE if labels else 0, labels=labels)


def _legend(entries: Mapping[str, Look], width: float) -> Scene:
    scene, x = Scene(width, 0), width
    for name, look in entries.items():
        sample, text = swatch(look), shortened(name, width - 30)
        if x + (length := sample.width + 4 + text_width(text)) > width:
            x, scene.height = 2, scene.height + LINE
        corner = np.array([x, scene.height - sample.height])
        scene.strokes += [Stroke([path + corner for path in stroke.paths], look) for stroke in sample.strokes]
        scene.marks += [Marks(marks.points + corner, look) for marks in sample.marks]
        scene.labels.append(Label(x + sample.width + 4, scene.height - 2.5, text, colour=INK))
        x += length + 12
    return scene
