"""A comparison's table as Markdown, LaTeX and CSV. Names are escaped, so that they stay text."""

import csv
import io
import re
from collections.abc import Sequence

from mmpolyp.evaluation.comparison.summary import Comparison, MethodSummary, MetricSummary
from mmpolyp.utils.text import escape_control_characters, escape_csv_formula

UNAVAILABLE = 'n/a'
CSV_COLUMNS = (
    *('method', 'test', 'fraction', 'metric', 'runs', 'mean', 'sd', 'difference', 'margin'),
    *('conclusion', 'parameters', 'frames_per_second', 'device'),
)
# An underscore between two letters or digits is never emphasis.
MARKDOWN_SYNTAX = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f'\\{character}' for character in '&%$#_{}'},
        # After `\\` or a rule, a leading `[` or `*` would be parsed as an argument.
        **{character: f'{{{character}}}' for character in '[*'},
        '\\': r'\textbackslash{}',
        '~': r'\textasciitilde{}',
        '^': r'\textasciicircum{}',
        '<': r'\textless{}',
        '>': r'\textgreater{}',
        '|': r'\textbar{}',
        '`': r'\textasciigrave{}',
        '±': r'$\pm$',
    }
)


def format_markdown_table(comparison: Comparison) -> str:
    """Format a table with aligned columns, which also serves for the terminal."""
    rows = [list(map(escape_markdown, cells)) for cells in _build_cells(comparison)]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, cells, widths))} |' for cells in rows)


def format_latex_table(comparison: Comparison, legend: Sequence[str]) -> str:
    """Format a ``tabular`` for the booktabs package, after ``legend`` as comments."""
    header, *rows = _build_cells(comparison)
    alignment = ''.join('l' if _is_text_column(title) else 'r' for title in header)
    lines = [f'% {escape_control_characters(sentence)}' for sentence in legend]
    lines += [rf'\begin{{tabular}}{{{alignment}}}', r'\toprule', _format_latex_row(header)]
    previous_group = None
    for summary, cells in zip(comparison.summaries, rows, strict=True):
        if (group := (summary.test, summary.fraction)) != previous_group:
            lines.append(r'\midrule')
        lines.append(_format_latex_row(cells))
        previous_group = group
    return '\n'.join([*lines, r'\bottomrule', r'\end{tabular}', ''])


def format_csv_table(comparison: Comparison) -> str:
    """Format ``CSV_COLUMNS``, with one row per summary and metric, and unrounded values."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator='\n')
    writer.writerow(CSV_COLUMNS)
    for summary in comparison.summaries:
        cost, is_baseline = summary.cost, summary.row == comparison.methods[0]
        for name, metric in summary.metrics.items():
            values = [summary.row, summary.test, summary.fraction, name, len(metric.values)]
            values += [metric.mean, metric.spread]
            values += (
                [''] * 3 if is_baseline else [metric.difference, metric.margin, metric.conclusion]
            )
            values += [cost.parameters, cost.frames_per_second, cost.device]
            writer.writerow(
                escape_csv_formula(value) if isinstance(value, str) else value for value in values
            )
    return text.getvalue()


def escape_markdown(text: str) -> str:
    """Escape control characters, and those that Markdown would read as markup."""
    return MARKDOWN_SYNTAX.sub(r'\\\g<0>', escape_control_characters(text))


def _is_text_column(title: str) -> bool:
    return title in ('test set', 'method', 'conclusion')


def _format_latex_row(cells: list[str]) -> str:
    escaped = (escape_control_characters(cell).translate(LATEX_ESCAPES) for cell in cells)
    row = ' & '.join(re.sub(r'^-(?=\d)', '$-$', cell) for cell in escaped)
    return re.sub('-(?=-)', '-{}', row) + r' \\'  # two hyphens would form a dash


def _build_cells(comparison: Comparison) -> list[list[str]]:
    """Return the header, then the unescaped cells of each summary."""
    rows = [_build_row(comparison, summary) for summary in comparison.summaries]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _build_row(comparison: Comparison, summary: MethodSummary) -> dict[str, str]:
    cells, baseline, first_name = {}, comparison.methods[0], comparison.metric_names[0]
    if len(comparison.tests) > 1:
        cells['test set'] = summary.test
    if comparison.fractions != [1]:
        cells['labels'] = f'{100 * summary.fraction:g}%'
    cells |= {'method': summary.row, 'runs': str(summary.run_count)}
    cells |= {name: _format_mean(summary.metrics.get(name)) for name in comparison.metric_names}
    difference = conclusion = ''
    if summary.row != baseline and (metric := summary.metrics.get(first_name)):
        conclusion = metric.conclusion
        if metric.difference is not None:
            difference = f'{metric.difference:+.1f}{_format_error(metric.margin)}'
    rate = summary.cost.frames_per_second
    return cells | {
        f'{first_name} minus {baseline}': difference,
        'conclusion': conclusion,
        'parameters (M)': f'{summary.cost.parameters / 1e6:.2f}',
        'frames/s': UNAVAILABLE if rate is None else f'{rate:.1f}',
    }


def _format_mean(metric: MetricSummary | None) -> str:
    return f'{metric.mean:.1f}{_format_error(metric.spread)}' if metric else UNAVAILABLE


def _format_error(error: float | None) -> str:
    return '' if error is None else f' ± {error:.1f}'
