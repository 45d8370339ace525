"""Rendering Jinja templates to HTML, with the style sheet and filters that all pages share."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from mmpolyp.utils.files import PathLike, write_atomically
from mmpolyp.visualization.drawing import format_timestamp


def write_page(
    path: PathLike, template_path: Path, context: Mapping[str, Any], **filters: Callable
) -> None:
    """Render a template, and write it atomically to ``path``.

    Args:
        template_path: A Jinja template. It may include ``style.css`` and the files beside it.
        context: The template's variables. Their text is HTML-escaped.
        **filters: Jinja filters in addition to ``clock``, ``count`` and ``data_url``.
    """
    environment = Environment(
        loader=FileSystemLoader([template_path.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shared_filters = {
        'clock': format_timestamp,
        'count': _format_count,
        'data_url': _encode_data_url,
    }
    environment.filters.update(shared_filters, **filters)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open('w', encoding='utf-8', errors='replace') as file,
    ):
        file.writelines(environment.get_template(template_path.name).generate(context))


def _encode_data_url(jpeg: bytes) -> str:
    return 'data:image/jpeg;base64,' + base64.b64encode(jpeg).decode()


def _format_count(count: int, noun: str) -> str:
    """Return text such as ``1 lesion`` or ``1,200 lesions``."""
    return f'{count:,} {noun}{"" if count == 1 else "s"}'
