"""The exception that commands print as one line, without a traceback."""


class MMPolypError(Exception):
    """An error in the user's input or environment. The message names the file and the cause.

    It holds only its message, so that it can be pickled across processes.
    """


def summarise_exception(error: Exception, max_length: int = 150) -> str:
    """Return the first line of a library's exception, truncated to ``max_length`` characters."""
    return str(error).partition('\n')[0][:max_length]


def check_version(stored_version: object, max_version: int, source: object) -> None:
    """Raise ``MMPolypError`` unless this release can read the format version of ``source``."""
    if not isinstance(stored_version, int):
        raise MMPolypError(f'{source}: the format version is {stored_version!r}, not an integer')
    if stored_version > max_version:
        raise MMPolypError(
            f'{source}: written in format {stored_version}, and this mmpolyp reads up to '
            f'{max_version}; upgrade it'
        )
