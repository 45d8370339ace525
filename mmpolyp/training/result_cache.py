"""Caching the result of a resumable step in its output directory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmpolyp.utils.errors import MMPolypError, check_version
from mmpolyp.utils.files import read_json, write_json

FORMAT_VERSION = 1
RESULT_FILE = 'stage.json'


def run_cached(directory: Path, compute_result: Callable[[], Any]) -> Any:
    """Return the result cached in ``directory``, or call ``compute_result`` and cache that.

    The result must be serialisable as JSON. The files of an interrupted call are never deleted,
    so that ``compute_result`` can resume from them.

    Raises:
        MMPolypError: If ``directory`` contains files, but no ``stage.json``.
    """
    path = directory / RESULT_FILE
    if path.exists():
        record = read_json(path)
        check_version(record.get('version'), FORMAT_VERSION, path)
        if 'result' in record:
            return record['result']
    elif directory.exists() and any(entry.name[0] != '.' for entry in directory.iterdir()):
        raise MMPolypError(
            f'{directory} contains files that mmpolyp did not write; choose another --out'
        )
    write_json(path, {'version': FORMAT_VERSION})
    result = compute_result()
    write_json(path, {'version': FORMAT_VERSION, 'result': result})
    return result
