"""A comparison's figures: runs and differences, curve overlays, and the label-fraction curve."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mmpolyp.evaluation.average_precision import RECALL_THRESHOLDS
from mmpolyp.evaluation.comparison.runs import FALSE_POSITIVE_RATES
from mmpolyp.evaluation.comparison.summary import Comparison, MetricSummary
from mmpolyp.utils.text import escape_control_characters

# The matplotlib settings under which the figures must be built and saved.
STYLE: dict[Any, Any] = {
    'text.parse_math': False,  # names stay text
    'text.usetex': False,
    'pdf.fonttype': 42,  # TrueType: publishers reject Type 3 fonts
    'font.size': 9,
    'axes.titlesize': 9,
    'axes.spines.top': False,
    'axes.spines.right': False,
    'grid.alpha': 0.3,
}
# Okabe and Ito's palette, for colour-blind readers. Line styles and markers serve greyscale print.
COLOURS = ('#000000', '#0072b2', '#d55e00', '#009e73', '#cc79a7', '#e69f00', '#56b4e9')
LINE_STYLES, MARKERS = ('--', '-', '-.', ':'), 'os^Dv'
PANEL_WIDTH, PANEL_HEIGHT = 3.4, 2.7  # inches: one column of a two-column page
LEGEND_ROW_HEIGHT, LEGEND_CHARACTERS_PER_PANEL = 0.2, 48


def plot_differences(comparison: Comparison) -> Figure | None:
    """Plot each run's first metric on the left, and differences from the baseline on the right."""
    name, methods = comparison.metric_names[0], comparison.methods
    groups: dict[tuple[str, float], dict[str, MetricSummary]] = {}
    for summary in comparison.summaries:
        if metric := summary.metrics.get(name):
            groups.setdefault((summary.test, summary.fraction), {})[summary.row] = metric
    if not groups:
        return None
    height = 0.5 + len(groups) * (0.6 + 0.3 * len(methods))
    figure = Figure(figsize=(8, height), layout='constrained')
    grid = figure.subplots(len(groups), 2, sharex='col', sharey=True, squeeze=False)
    for (value_axes, difference_axes), (group, metrics) in zip(grid, groups.items(), strict=True):
        for method, metric in metrics.items():
            y = methods.index(method)
            colour = _get_line_style(y)['color']
            value_axes.plot(metric.values, [y] * len(metric.values), 'o', color=colour, alpha=0.4)
            value_axes.plot(metric.mean, y, '|', color=colour, markersize=16)
            if y and metric.difference is not None:
                difference_axes.errorbar(
                    metric.difference, y, xerr=metric.margin, fmt='o', color=colour, capsize=3
                )
        difference_axes.axvline(0, color='grey', linewidth=1)
        value_axes.set_title(_format_title(comparison, *group), loc='left')
    labels = list(map(escape_control_characters, methods))
    grid[0, 0].set_yticks(range(len(methods)), labels)
    grid[-1, 0].set(xlabel=f'{name} of each run, and the mean', ylim=(len(methods) - 0.5, -0.5))
    grid[-1, 1].set_xlabel(f'Difference from {labels[0]}, with 95% interval')
    return figure


def plot_precision_recall(comparison: Comparison) -> Figure | None:
    """Overlay the methods' precision-recall curves at IoU 0.5."""
    labels = {'xlabel': 'Recall (%)', 'ylabel': 'Precision at IoU 0.5 (%)'}
    return _plot_curves(comparison, 'precision', 100 * RECALL_THRESHOLDS, labels)


def plot_froc(comparison: Comparison) -> Figure | None:
    """Overlay the methods' class-agnostic FROC curves."""
    labels = {'xlabel': 'False positives per image', 'ylabel': 'Sensitivity (%)'}
    return _plot_curves(comparison, 'sensitivity', FALSE_POSITIVE_RATES, labels | {'xscale': 'log'})


def plot_label_fractions(comparison: Comparison) -> Figure | None:
    """Plot the first metric's mean and SD against the fraction of labels, if there are several."""
    name = comparison.metric_names[0]
    summaries = [summary for summary in comparison.summaries if name in summary.metrics]
    tests = list(dict.fromkeys(summary.test for summary in summaries))
    if len(comparison.fractions) < 2 or not tests:
        return None
    figure, panels = _create_panels(comparison.methods, 1, len(tests), has_markers=True)
    for axes, test in zip(panels, tests, strict=True):
        for index, method in enumerate(comparison.methods):
            points = [
                (100 * summary.fraction, metric.mean, metric.spread or 0)
                for summary in summaries
                if (summary.test, summary.row) == (test, method)
                for metric in [summary.metrics[name]]
            ]
            if points:
                style = _get_line_style(index, has_markers=True)
                axes.errorbar(*np.transpose(points), capsize=2, elinewidth=0.8, **style)
        axes.set(xlabel='Share of the training labels (%)', ylabel=f'{name} (mean and SD)')
        axes.set_xlim(left=0)
        axes.set_title(_format_title(comparison, test))
    return figure


def _plot_curves(
    comparison: Comparison, key: str, x: np.ndarray, axes_settings: dict[str, str]
) -> Figure | None:
    """Plot each method's mean over runs of ``curves[key]``, by fraction and test set."""
    runs = [run for run in comparison.runs if key in run.curves]
    if not (tests := list(dict.fromkeys(run.test for run in runs))):
        return None
    figure, panels = _create_panels(comparison.methods, len(comparison.fractions), len(tests))
    for axes, (fraction, test) in zip(panels, product(comparison.fractions, tests), strict=True):
        for index, method in enumerate(comparison.methods):
            group = test, fraction, method
            curves = [run.curves[key] for run in runs if (run.test, run.fraction, run.row) == group]
            if curves:
                axes.plot(x, 100 * np.mean(curves, 0), **_get_line_style(index))
        axes.set(xlim=(x[0], x[-1]), ylim=(0, 102), **axes_settings)
        axes.xaxis.set_major_formatter('{x:g}')  # a log axis's default labels need mathtext
        axes.set_title(_format_title(comparison, test, fraction))
    return figure


def _create_panels(
    methods: Sequence[str], row_count: int, column_count: int, has_markers: bool = False
) -> tuple[Figure, list[Axes]]:
    """Create a grid of axes, in row-major order, with a legend of ``methods`` below it."""
    labels = list(map(escape_control_characters, methods))
    entry_length = max(map(len, labels)) + 8  # with the line sample and the padding
    legend_columns = max(1, column_count * LEGEND_CHARACTERS_PER_PANEL // entry_length)
    legend_height = LEGEND_ROW_HEIGHT * np.ceil(len(labels) / legend_columns)
    size = column_count * PANEL_WIDTH, row_count * PANEL_HEIGHT + legend_height
    figure = Figure(figsize=size, layout='constrained')
    panels = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for axes in panels:
        axes.grid()
    handles = [
        Line2D([], [], **_get_line_style(index, has_markers)) for index in range(len(labels))
    ]
    legend = figure.legend(
        handles,
        ['name'] * len(labels),
        loc='outside lower center',
        ncols=legend_columns,
        frameon=False,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)  # `legend` itself may drop a label with a leading underscore
    return figure, panels


def _get_line_style(index: int, has_markers: bool = False) -> dict[str, Any]:
    return {
        'color': COLOURS[index % len(COLOURS)],
        'linestyle': LINE_STYLES[index % len(LINE_STYLES)],
        'linewidth': 1.4,
        'marker': MARKERS[index % len(MARKERS)] if has_markers else '',
        'markersize': 4,
    }


def _format_title(comparison: Comparison, test: str, fraction: float | None = None) -> str:
    """Name the test set and the fraction, each only if the comparison has several."""
    parts = [escape_control_characters(test)] if len(comparison.tests) > 1 else []
    if fraction and len(comparison.fractions) > 1:
        parts.append(f'{100 * fraction:g}% of the labels')
    return ', '.join(parts)
