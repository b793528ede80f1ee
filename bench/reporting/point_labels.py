"""Names beside the points of a scatter plot, placed so that they cover no point and no other name."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import Bbox

from bench.reporting.style import MUTED, Look, literal

SIZE, LETTER, GAP = 6.5, 3.9, 4.0  # in points: the type, about the width of a letter, and the room around a point
LETTERS, MOST = 24, 30  # in a name, and names on a panel
SIDES = ((1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1))


def label_points(axes: Axes, points: Sequence[tuple[str, Line2D]]) -> None:
    """On axes that have their limits and their place. Outlying points come first, and a crowded one has no name."""
    if not points:
        return
    scale = 72 / axes.figure.dpi
    data = np.array([np.asarray(line.get_xydata())[0] for _, line in points])
    places, frame = axes.transData.transform(data) * scale, Bbox(axes.bbox.get_points() * scale)
    taken = [Bbox([place - GAP + 1, place + GAP - 1]) for place in places]
    outlying = np.argsort(-np.linalg.norm(places - np.median(places, 0), axis=1), kind="stable")
    for index in outlying[:MOST]:
        name = points[index][0]
        size = np.array([LETTER * min(len(name), LETTERS), SIZE])
        for side in SIDES:
            offset = np.array(side) * (size / 2 + (GAP, 1))
            box = Bbox([places[index] + offset - size / 2, places[index] + offset + size / 2])
            if frame.contains(*box.min) and frame.contains(*box.max) and not box.count_overlaps(taken):
                taken.append(box)
                look: Look = {"size": SIZE, "color": MUTED, "ha": "left" if side[0] > 0 else "right", "va": "center"}
                shift = side[0] * GAP, offset[1]
                axes.annotate(literal(name, LETTERS), data[index], shift, textcoords="offset points", **look)
                break
