"""The text summary of an import: dataset statistics and diagnostics."""

from collections import Counter, defaultdict

from mmpolyp.data.labels.provenance.grouping import INFERRED_GROUP
from mmpolyp.data.labels.records import LabelSet
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.structures.diagnostics import format_diagnostics, group_by_message
from mmpolyp.utils.text import escape_control_characters


def format_summary(label_set: LabelSet, split_method: str, max_examples: int | None = None) -> str:
    """Return the counts for each split, and each diagnostic with up to ``max_examples`` files."""
    lines = [f'Layout: {label_set.layout}', f'Split: {split_method}', '']
    lines += _format_count_table(label_set)
    for message, subjects in group_by_message(label_set.diagnostics).items():
        lines += ['', f'{message} ({len(subjects):,}):']
        lines += [f'  {subject}' for subject in subjects[:max_examples]]
        if max_examples and len(subjects) > max_examples:
            lines.append(f'  and {len(subjects) - max_examples:,} more')
    if label_set.previous_notes:
        lines += ['', 'When these labels were first imported:']
        lines += [f'  {note}' for note in label_set.previous_notes]
    return '\n'.join(map(escape_control_characters, lines))


def _format_count_table(label_set: LabelSet) -> list[str]:
    counts: dict[str, Counter] = defaultdict(Counter)
    for split in SPLITS:
        samples = [sample for sample in label_set.samples if sample.split == split]
        class_counts = Counter(f'  {box.name}' for sample in samples for box in sample.boxes)
        counts[split].update(class_counts, images=len(samples), boxes=class_counts.total())
        counts[split]['videos'] = len({sample.video for sample in samples if sample.video})
        counts[split]['negative frames'] = sum(not sample.boxes for sample in samples)
        counts['all'] += counts[split]
    class_rows = [f'  {name}' for name in label_set.classes]
    rows, columns = ['images', 'videos', 'negative frames', 'boxes', *class_rows], (*SPLITS, 'all')
    width = max(map(len, rows))
    header = ' ' * width + ''.join(f'{column:>10}' for column in columns)
    return [header] + [
        row.ljust(width) + ''.join(f'{counts[column][row]:>10,}' for column in columns)
        for row in rows
    ]


def format_report_lines(label_set: LabelSet) -> list[str]:
    """Return one line for each kind of diagnostic, after the lines of a previous import.

    Inferred groups are only counted, because their names may identify patients.
    """
    groups = [entry for entry in label_set.diagnostics if entry.code == INFERRED_GROUP.code]
    others = [entry for entry in label_set.diagnostics if entry.code != INFERRED_GROUP.code]
    lines = format_diagnostics(others) + format_diagnostics(groups, max_examples=0)
    return list(dict.fromkeys(label_set.previous_notes + lines))
