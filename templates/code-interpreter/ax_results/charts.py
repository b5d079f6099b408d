"""Reads the data back out of a Matplotlib figure, in the form of the SDK's `Chart`."""

import math
import re
from collections.abc import Iterable
from typing import Any

Chart = dict[str, Any]

UNIT = re.compile(r"[(\[]([^()\[\]]+)[)\]]\s*$")
# The outline that `boxplot` draws has four corners, and then the first again.
BOX_POINTS = 5


def describe(figure: Any) -> Chart | None:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) > 1:
        return {"type": "superchart", "title": figure.get_suptitle() or None, "elements": charts}
    return {**charts[0], "title": charts[0]["title"] or figure.get_suptitle() or None} if charts else None


def _chart(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    for kind, read in (
        ("pie", _wedges),
        ("bar", _bars),
        ("box_and_whisker", _boxes),
        ("scatter", _dots),
        ("line", _lines),
    ):
        try:
            if axes.name == "rectilinear" and (found := read(axes)):
                return {**chart, "type": kind, **found}
        except (TypeError, ValueError, IndexError):
            # The picture is still a result, whatever is drawn in it.
            continue
    return chart


def _wedges(axes: Any) -> Chart | None:
    wedges = [patch for patch in axes.patches if type(patch).__name__ == "Wedge"]
    elements = [
        {"label": it.get_label(), "angle": _number(it.theta2 - it.theta1), "radius": float(it.r)} for it in wedges
    ]
    return {"elements": elements} if elements else None


def _bars(axes: Any) -> Chart | None:
    groups = [group for group in axes.containers if type(group).__name__ == "BarContainer" and len(group)]
    if not groups:
        return None
    is_upright = groups[0].orientation != "horizontal"
    across, elements = axes.xaxis if is_upright else axes.yaxis, []
    for index, group in enumerate(groups):
        for bar in group:
            label = _name_at(across, bar.get_center()[0 if is_upright else 1])
            value = _number(bar.get_height() if is_upright else bar.get_width())
            elements.append({"label": label, "group": _label(group, f"Group {index}"), "value": value})
    return {**_titles(axes, is_upright), "elements": elements}


def _boxes(axes: Any) -> Chart | None:
    """Each box has a line for its median, two whiskers, and markers for its outliers."""
    lines = [(line.get_xydata().tolist(), line.get_linestyle() == "None") for line in axes.lines]
    outlines = [points for points, _ in lines] + [
        patch.get_path().vertices[:BOX_POINTS].tolist() for patch in axes.patches
    ]
    outlines = [points for points in outlines if len(points) == BOX_POINTS and points[0] == points[-1]]
    if not outlines:
        return None
    # An outline starts along the edge of the first quartile.
    is_upright = outlines[0][0][1] == outlines[0][1][1] and outlines[0][0][0] != outlines[0][1][0]
    across, along, elements = int(not is_upright), int(is_upright), []
    for outline in outlines:
        places, values = [point[across] for point in outline], [point[along] for point in outline]
        edges, middle = [min(places), max(places)], (min(places) + max(places)) / 2
        own = [
            (points, is_dots) for points, is_dots in lines if all(edges[0] <= it[across] <= edges[1] for it in points)
        ]
        strokes = [points for points, is_dots in own if len(points) == 2 and not is_dots]
        medians = [start[along] for start, end in strokes if sorted([start[across], end[across]]) == edges]
        ends = [point[along] for stroke in strokes for point in stroke]
        elements.append(
            {
                "label": _name_at(axes.xaxis if is_upright else axes.yaxis, middle),
                "min": min(ends),
                "first_quartile": min(values),
                "median": medians[0],
                "third_quartile": max(values),
                "max": max(ends),
                "outliers": [point[along] for points, is_dots in own if is_dots for point in points],
            }
        )
    return {**_titles(axes, is_upright), "elements": elements}


def _dots(axes: Any) -> Chart | None:
    sets = [dots for dots in axes.collections if type(dots).__name__ == "PathCollection"]
    return _points(axes, [(_label(it, f"Dataset {index}"), it.get_offsets().tolist()) for index, it in enumerate(sets)])


def _lines(axes: Any) -> Chart | None:
    # A line across the whole chart, as from `axhline`, has other coordinates, and is no data.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData and len(line.get_xydata())]
    return _points(axes, [(_label(it, f"Line {index}"), it.get_xydata().tolist()) for index, it in enumerate(lines)])


def _points(axes: Any, series: list[tuple[str, list[list[float]]]]) -> Chart | None:
    if not series:
        return None
    chart = _titles(axes, is_upright=True)
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, axis.get_ticklocs())
        chart[f"{name}_tick_labels"] = [label.get_text() for label in axis.get_ticklabels()]
    chart["elements"] = []
    for label, points in series:
        xs, ys = _values(axes.xaxis, (x for x, _ in points)), _values(axes.yaxis, (y for _, y in points))
        chart["elements"].append({"label": label, "points": list(zip(xs, ys, strict=True))})
    return chart


def _titles(axes: Any, is_upright: bool) -> Chart:
    """The SDK's x is the axis of the categories, whichever way a chart lies."""
    labels, chart = [axes.get_xlabel(), axes.get_ylabel()], Chart()
    for name, label in zip("xy", labels if is_upright else labels[::-1], strict=True):
        unit = UNIT.search(label)
        chart |= {f"{name}_label": label or None, f"{name}_unit": unit and unit[1]}
    return chart


def _scale(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def _values(axis: Any, numbers: Iterable[float | None]) -> list[str | float | None]:
    from matplotlib.dates import num2date

    values = [_number(number) for number in numbers]
    match _scale(axis):
        case "datetime":
            return [None if it is None else num2date(it).replace(tzinfo=None).isoformat() for it in values]
        case "categorical":
            return [None if it is None else axis.get_major_formatter()(it) for it in values]
    return list(values)


def _name_at(axis: Any, place: float) -> str:
    """The label of the nearest tick if the axis has names, and otherwise the place itself."""
    if _scale(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator":
        ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
        return str(min(ticks, key=lambda tick: abs(tick[0] - place))[1].get_text())
    return str(_values(axis, [place])[0]) if _scale(axis) == "datetime" else f"{place:g}"


def _label(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _number(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
