"""Diagnostics of a stored pool, derived from its ``pool.json``."""

from typing import Any

from mmpolyp.structures.diagnostics import Diagnostic, Severity

MAX_REPORTED_PROBLEMS = 10


def get_pool_diagnostics(summary: dict[str, Any]) -> list[Diagnostic]:
    """Return the frame counts, problems and stored notes of a pool, for another command's report.

    Args:
        summary: The content of ``pool.json``.
    """
    drop_counts = ', '.join(
        f'{count:,} {reason}' for reason, count in summary['dropped'].items() if count
    )
    counts = f'Kept {summary["kept"]:,} of {summary["read"]:,} frames'
    counts += f'; dropped {drop_counts}.' if drop_counts else '.'
    problems = find_source_problems(summary)
    if len(problems) > MAX_REPORTED_PROBLEMS:
        # The last one is kept, because it may be the count of unfinished sources.
        omitted_count = len(problems) - MAX_REPORTED_PROBLEMS
        message = f'{omitted_count:,} more sources had problems; see pool.json.'
        problems[MAX_REPORTED_PROBLEMS - 1 : -1] = [
            Diagnostic('more-source-problems', Severity.WARNING, message)
        ]
    return [
        Diagnostic('pool-frame-counts', Severity.INFO, counts),
        *problems,
        *(Diagnostic('pool-note', Severity.INFO, note) for note in summary.get('notes', [])),
    ]


def find_source_problems(summary: dict[str, Any]) -> list[Diagnostic]:
    """Return a diagnostic for each damaged or empty source, and one for all unfinished sources."""
    problems = []
    for video in summary['videos']:
        if video['problem']:
            message = f'{video["name"]}: {video["problem"]}; kept {video["kept"]:,} frames.'
            problems.append(Diagnostic('damaged-source', Severity.ERROR, message))
        elif video['finished'] and not video['kept']:
            reason = max(video['dropped'], key=video['dropped'].get)
            message = f'{video["name"]}: no frame was kept; most were dropped as {reason}.'
            problems.append(Diagnostic('no-frames-kept', Severity.WARNING, message))
    if unfinished_count := sum(not video['finished'] for video in summary['videos']):
        message = (
            f'{unfinished_count:,} source(s) were not read to the end; '
            'run `mmpolyp frames` to resume them.'
        )
        problems.append(Diagnostic('unfinished-sources', Severity.WARNING, message))
    return problems
