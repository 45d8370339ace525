"""Escaping of user-supplied text, so that a terminal or a spreadsheet treats it as text."""


def escape_control_characters(line: str) -> str:
    """Return ``line`` with its control characters as backslash escapes, for a terminal."""
    return line if line.isprintable() else repr(line)[1:-1]


def escape_csv_formula(text: str) -> str:
    """Prefix ``text`` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.startswith(('\t', '\r')) or text.lstrip().startswith(('=', '+', '-', '@'))
    return f"'{text}" if is_formula else text
