"""The layout of a ``fit`` run directory. Importing this module does not load torch."""

from pathlib import Path
from typing import NamedTuple

from mmpolyp.inference.model_directory import find_model_directory

RUN_RECORD_FILE = 'fit.json'
LARGE_MODEL_DIRECTORY = 'large_model'  # the exported teacher
PSEUDO_LABELS_FILE = 'stages/teacher/pseudo_labels.json'
HISTORY_DIRECTORY = 'history'  # in ``data/``: the images of the runs that this run continues


class ModelLocation(NamedTuple):
    """A model directory, and the run of ``fit`` that contains it, if there is one."""

    model_directory: Path
    run_directory: Path | None


def locate_model(path: Path) -> ModelLocation:
    """Find the model and its run, given either a model directory or a run directory.

    A run directory has ``fit.json`` or ``data/train.json``. An incomplete run still counts, so that
    its held-out images are never silently ignored. ``run_directory`` is absolute.
    ``model_directory`` is not checked to hold a model.
    """
    model_directory = find_model_directory(path)
    candidates = [] if model_directory == path else [path.resolve()]
    candidates.append(model_directory.resolve().parent)  # the model may be a symbolic link
    return ModelLocation(model_directory, next(filter(_is_run_directory, candidates), None))


def _is_run_directory(path: Path) -> bool:
    return (path / RUN_RECORD_FILE).is_file() or (path / 'data' / 'train.json').is_file()


def list_history_files(data_directory: Path, split: str) -> list[Path]:
    """List the COCO files of the images that previous runs had in ``split``."""
    return sorted(data_directory.glob(f'{HISTORY_DIRECTORY}/{split}-*.json'))
