"""Writing the output files of ``mmpolyp compare``."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import matplotlib

from mmpolyp.evaluation.comparison import figures, tables
from mmpolyp.evaluation.comparison.summary import Comparison, MethodSummary
from mmpolyp.utils.files import write_atomically, write_json

COMPARISON_FORMAT_VERSION = 1
FIGURE_PLOTTERS = {
    'comparison': figures.plot_differences,
    'precision_recall': figures.plot_precision_recall,
    'froc': figures.plot_froc,
    'label_fractions': figures.plot_label_fractions,
}
FIGURE_FORMATS = ('pdf', 'svg', 'png')
COMPARISON_FILE_NAMES = (
    *(f'comparison.{suffix}' for suffix in ('json', 'md', 'csv', 'tex')),
    *(f'{name}.{suffix}' for name in FIGURE_PLOTTERS for suffix in FIGURE_FORMATS),
)
FOLD_INTERVAL_SCOPE = 'a 95% interval over folds, corrected for the training images that they share'
SEED_INTERVAL_SCOPE = (
    'a 95% interval over seeds, which holds only for these training and test images'
)


def write_comparison(
    output_directory: Path, comparison: Comparison, threshold: float, notes: Sequence[str] = ()
) -> str:
    """Write the tables and the figures, and return the Markdown table with its legend.

    Args:
        threshold: The score threshold at which the runs' metrics were computed.
        notes: Formatted diagnostics.
    """
    content = {
        'version': COMPARISON_FORMAT_VERSION,
        'threshold': threshold,
        'summary': [_flatten_summary(comparison, summary) for summary in comparison.summaries],
        'runs': [asdict(run) for run in comparison.runs],
        'notes': list(notes),
    }
    write_json(output_directory / 'comparison.json', content, indent=1)
    legend = _build_legend(comparison, threshold)
    table = f'{tables.format_markdown_table(comparison)}\n{_format_list(legend)}'
    texts = {
        'md': f'{table}{_format_list(notes)}\n',
        'csv': tables.format_csv_table(comparison),
        'tex': tables.format_latex_table(comparison, legend),
    }
    for suffix, text in texts.items():
        with write_atomically(output_directory / f'comparison.{suffix}') as temporary_path:
            temporary_path.write_text(text, encoding='utf-8', errors='replace')
    _write_figures(output_directory, comparison)
    return table


def _flatten_summary(comparison: Comparison, summary: MethodSummary) -> dict[str, Any]:
    """Return an entry of ``summary`` in comparison.json, with the first metric at the top level."""
    entry = asdict(summary)
    cost = entry.pop('cost')
    return entry | cost | entry['metrics'].get(comparison.metric_names[0], {})


def _build_legend(comparison: Comparison, threshold: float) -> list[str]:
    sentences, has_folds = [], any(run.fold for run in comparison.runs)
    if has_folds or any(run.seed for run in comparison.runs):
        scope = FOLD_INTERVAL_SCOPE if has_folds else SEED_INTERVAL_SCOPE
        sentences.append(f'A metric is the mean ± SD over runs. A difference has {scope}.')
    if not all(name.startswith('AP') for name in comparison.metric_names):
        sentences.append(f'Metrics other than AP are at a score threshold of {threshold:g}.')
    device = comparison.summaries[0].cost.device
    return [*sentences, f'Frames a second are for one image at a time, on {device}.']


def _format_list(sentences: Sequence[str]) -> str:
    return ''.join(f'\n- {tables.escape_markdown(sentence)}' for sentence in sentences)


def _write_figures(output_directory: Path, comparison: Comparison) -> None:
    """Write each figure that has data, and delete a previous file of one that has none."""
    with matplotlib.rc_context(figures.STYLE):
        for name, plot in FIGURE_PLOTTERS.items():
            figure = plot(comparison)
            for path in (output_directory / f'{name}.{suffix}' for suffix in FIGURE_FORMATS):
                if figure is None:
                    path.unlink(missing_ok=True)
                    continue
                with write_atomically(path) as temporary_path:
                    figure.savefig(temporary_path, dpi=150)
                figure.set_layout_engine('none')  # the other formats reuse the layout
