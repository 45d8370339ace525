"""Parsing delimited text labels, as scripts, editors and spreadsheets save them."""

import re
from collections.abc import Callable, Sequence

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.utils.errors import MMPolypError

NUMBER_PATTERN = re.compile(r'[-+]?(?:\d{1,9}(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d{1,2})?', re.ASCII)
_COORDINATE_COLUMN_PATTERN = re.compile(
    r'(?<![a-z])(?:[xy]|w(?:idth)?|h(?:eight)?|c[xy]|[xy].?(?:min|max|c\w*))(?![a-z])'
)
# A spreadsheet's error value, such as #N/A or #DIV/0!, does not start a comment.
_COMMENT_PATTERN = re.compile(r'#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])')
# A spreadsheet's total row, whose column sums would otherwise be read as a box of class "Total".
_TOTAL_ROW_PATTERN = re.compile(r'"?(?:grand )?(?:total|sum)\b[\W\d]*$', re.I)
_MISSING_VALUE_PATTERN = re.compile(r'-?(?:nan|inf|none|null|na|#.+)', re.I)
_DELIMITER_PATTERN = re.compile(r'[\s;|]+')
_XYXY_HEADERS = ('xminyminxmaxymax', 'xyxy')
_SNIFF_BYTES = 2000  # a file's first box must start within these


def parse_number(text: str) -> float:
    """Parse a finite number with a decimal point or a decimal comma.

    Raises:
        ValueError: With a message for the user, if ``text`` is not a number or is ambiguous.
    """
    if not NUMBER_PATTERN.fullmatch(text):
        raise ValueError(f'{text!r:.40} is not a number')
    if ',' in text and re.fullmatch(r'[1-9]\d?,\d{3}', text):
        raise ValueError(
            f'{text} is ambiguous: the comma may be a thousands or a decimal separator; '
            'write it without a comma'
        )
    return float(text.replace(',', '.'))


def split_fields(line: str) -> list[str]:
    """Split a line. Commas are delimiters unless semicolons, tabs or spaces already are."""
    fields = _DELIMITER_PATTERN.split(line.replace('"', ' ').strip(' \t,;'))
    if len(fields) < 4 or any(field[-1] == ',' or field.count(',') > 1 for field in fields):
        return ' '.join(fields).replace(',', ' ').split()
    return fields


def parse_rows(
    tree: FileTree,
    file: str,
    parse_row: Callable[[str], None],
    valid_headers: Sequence[str] = _XYXY_HEADERS,
) -> None:
    """Call ``parse_row`` on each line of ``file`` that is not a comment, header or total row.

    Args:
        valid_headers: The accepted orders of the coordinate columns, each as concatenated names.

    Raises:
        MMPolypError: With the file and line number, if ``parse_row`` raises ValueError or a header
            has another column order.
    """
    lines = [entry for entry in tree.read_lines(file) if not _is_ignored(entry[1])]
    is_header = True
    for line_number, line in lines:
        try:
            is_header = is_header and line_number != lines[-1][0] and _is_header(line)
            if not is_header:
                if valid_headers == _XYXY_HEADERS:  # the coordinates are in pixels
                    _check_no_thousands_point(line)
                parse_row(line)
                continue
            columns = _COORDINATE_COLUMN_PATTERN.findall(line.lower().replace('_', ''))
            if len(columns) > 3 and ''.join(columns).replace(' ', '') not in valid_headers:
                raise ValueError(
                    f'the columns {" ".join(columns):.60} are not in the expected order'
                )
        except ValueError as error:
            raise MMPolypError(f'{tree.get_path(file)}, line {line_number}: {error}') from None


def _is_ignored(line: str) -> bool:
    return bool(_COMMENT_PATTERN.match(line) or _TOTAL_ROW_PATTERN.match(line))


def _check_no_thousands_point(line: str) -> None:
    if ';' in line and (ambiguous := re.search(r'(?<![\w.])[1-9]\.\d{3}(?![\w.])', line)):
        raise ValueError(
            f'{ambiguous[0]} is ambiguous: the point may be a thousands or a decimal separator; '
            'write integer pixel coordinates'
        )


def _is_header(line: str) -> bool:
    if line.replace(' ', '').isdigit():
        return False
    fields = split_fields(line)
    value_count = sum(
        bool(NUMBER_PATTERN.fullmatch(field) or _MISSING_VALUE_PATTERN.fullmatch(field))
        for field in fields
    )
    return value_count < 2 and value_count < len(fields) / 2


def detect_text_format(tree: FileTree, file: str) -> str | None:
    """Return 'yolo' if the first box is normalised, 'corners' if not, or None if there is none."""
    head = tree.read_bytes(file)[:_SNIFF_BYTES].decode(errors='ignore').replace('\0', '')
    for line in head.splitlines():
        fields = split_fields(line)
        numbers = [float(f.replace(',', '.')) for f in fields if NUMBER_PATTERN.fullmatch(f)]
        if len(numbers) >= max(4, len(fields) / 2) and not _is_ignored(line):
            return 'yolo' if max(numbers[1:4]) <= 2 else 'corners'
    return None


def is_text_label(tree: FileTree, file: str) -> bool:
    """Return whether ``file`` has a box, or is empty or '0' like the label of a negative frame."""
    return bool(detect_text_format(tree, file)) or tree.read_bytes(file).strip() in (b'', b'0')
