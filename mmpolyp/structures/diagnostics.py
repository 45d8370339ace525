"""Diagnostics: typed records of what a step skipped, repaired or assumed.

Code branches on a diagnostic's ``code`` and ``severity``, never on its ``message``. Diagnostics
become text only in the terminal, in a report, or in the ``notes`` of a stored file.

Example:
    >>> MISSING = Diagnostic('missing-image', Severity.ERROR, 'Skipped missing images')
    >>> format_diagnostics(MISSING.with_paths(['a.jpg', 'b.jpg']))
    ['Skipped missing images (2): a.jpg, b.jpg.']
"""

import sys
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from mmpolyp.utils.text import escape_control_characters


class Severity(IntEnum):
    """The effect of a diagnostic's cause on the result."""

    INFO = 0  # the input was used as it is
    WARNING = 1  # the input was repaired, interpreted, or excluded on purpose
    ERROR = 2  # the input could not be used, and was skipped


class Diagnostic(NamedTuple):
    """One finding about an input.

    Attributes:
        code: Identifier of the kind of finding, in kebab case.
        message: The text that all findings of this kind share. Without ``path`` and ``detail``,
            it is shown as it is, and must be a whole sentence.
        path: The file or directory concerned, if there is one.
        detail: What is specific to this finding, such as a frame number or a class name.
    """

    code: str
    severity: Severity
    message: str
    path: str = ''
    detail: str = ''

    @property
    def subject(self) -> str:
        """``path`` and ``detail`` as one string."""
        return ': '.join(filter(None, (self.path, self.detail)))

    def with_path(self, path: str, detail: str = '') -> 'Diagnostic':
        """Return this kind of finding for one file."""
        return Diagnostic(self.code, self.severity, self.message, path, detail)

    def with_paths(self, paths: Iterable[str]) -> list['Diagnostic']:
        """Return this kind of finding for each of several files."""
        return [self.with_path(path) for path in paths]

    def with_details(self, details: Iterable[str]) -> list['Diagnostic']:
        """Return this kind of finding for each of several names that are not files."""
        return [self.with_path('', detail) for detail in details]


def group_by_message(diagnostics: Iterable[Diagnostic]) -> dict[str, list[str]]:
    """Map each distinct message to its subjects, in order of first occurrence."""
    subjects = defaultdict(list)
    for diagnostic in diagnostics:
        subjects[diagnostic.message].append(diagnostic.subject)
    return dict(subjects)


def format_diagnostics(diagnostics: Iterable[Diagnostic], max_examples: int = 3) -> list[str]:
    """Return one line for each message, with its count and at most ``max_examples`` subjects."""
    lines = []
    for message, subjects in group_by_message(diagnostics).items():
        distinct = [subject for subject in dict.fromkeys(subjects) if subject]
        examples = ', '.join(distinct[:max_examples])
        remainder = ' and others' if len(distinct) > max_examples else ''
        ending = f': {examples}{remainder}.' if examples else '.'
        lines.append(f'{message} ({len(subjects):,}){ending}' if distinct else message)
    return lines


def print_notes(lines: Iterable[str]) -> None:
    """Print formatted diagnostics to standard error."""
    for line in lines:
        print(escape_control_characters(f'Note: {line}'), file=sys.stderr)
