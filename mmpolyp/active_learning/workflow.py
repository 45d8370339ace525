"""``suggest``: selects the most informative frames, and exports them to CVAT and Label Studio."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mmpolyp.active_learning.candidates import list_candidates
from mmpolyp.active_learning.existing_labels import ExistingLabels
from mmpolyp.active_learning.frame_writer import FrameWriter, SuggestedFrame
from mmpolyp.active_learning.outputs import IMAGE_DIRECTORY_NAME, OUTPUT_NAMES, write_outputs
from mmpolyp.active_learning.scoring import FeatureExtractor
from mmpolyp.active_learning.selection import iter_selected_frames
from mmpolyp.data.labels.records import DEFAULT_CLASS
from mmpolyp.data.labels.suggested_frames import FrameOrigin
from mmpolyp.data.sources.media_files import MAX_REPORTED_FILES
from mmpolyp.data.splits.held_out import drop_held_out
from mmpolyp.data.splits.name_parsing import compile_pattern
from mmpolyp.inference.detector import Detector
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity, format_diagnostics
from mmpolyp.training.run_directory import locate_model
from mmpolyp.training.seen_images import SeenImages
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import (
    PathLike,
    Paths,
    describe_sources,
    lock_output_directory,
    to_path_list,
)
from mmpolyp.utils.progress import track_progress

MAX_FRAME_COUNT = 1000  # Label Studio accepts files of up to 250 MB
WORK_DIRECTORY_NAME = '.suggest-in-progress'
NO_HELD_OUT_IMAGES = Diagnostic(
    'no-held-out-images',
    Severity.WARNING,
    'No validation or test images are known; pass them with --held-out.',
)


@dataclass(frozen=True)
class Suggestions:
    """The result of ``suggest``.

    Attributes:
        frames: The selected frames, the most informative first.
        candidates: The number of frames among which they were selected.
        notes: The formatted diagnostics: what was skipped or assumed.
    """

    frames: list[SuggestedFrame]
    candidates: int
    notes: list[str]


def suggest(
    model: PathLike | None,
    source: Paths,
    out: PathLike,
    *,
    count: int = 100,
    labelled: Paths | None = None,
    held_out: Paths | None = None,
    patient: str | None = None,
    overwrite: bool = False,
) -> Suggestions:
    """Select up to ``count`` frames to label, and write them with model-labelled boxes to ``out``.

    Args:
        model: A run directory of ``fit``, or a model directory. A run also provides the labelled
            and held-out images. With None, frames are selected for diversity alone.
        source: One or several recordings, pools, images, directories of them, or COCO files.
        labelled: Further label sources. Their own validation and test splits are held out.
        held_out: Further label sources, which are held out entirely.
        patient: A regular expression that extracts the patient from a name, or 'none'. Defaults
            to the pattern of the run.
        overwrite: Whether to replace previous suggestions in ``out``.

    Raises:
        MMPolypError: If an argument is invalid, or no frame can be selected.
    """
    if not 0 < count <= MAX_FRAME_COUNT:
        raise MMPolypError(f'count must be between 1 and {MAX_FRAME_COUNT:,}, but is {count}')
    if patient:
        compile_pattern('patient', patient)
    sources, labelled, held_out = map(to_path_list, (source, labelled, held_out))
    _check_paths(sources, [*labelled, *held_out], Path(out))
    detector, run_directory = None, None
    if model is not None:
        model_directory, run_directory = locate_model(Path(model))
        detector = Detector(model_directory)

    with (
        lock_output_directory(out, 'suggest', OUTPUT_NAMES, overwrite) as output_directory,
        _create_work_directories(output_directory) as (pools_directory, staging_directory),
    ):
        labels = ExistingLabels(patient, output_directory.resolve() / IMAGE_DIRECTORY_NAME)
        if run_directory:
            labels.add_run(run_directory)
        if model is not None:
            seen = SeenImages.load(model_directory)
            labels.held_out |= seen.index_split('val') | seen.index_split('test')
        labels.add_sources(labelled, held_out, staging_directory / 'labels')
        frames, input_diagnostics = list_candidates(
            [path.resolve() for path in sources], labels.patient_pattern, pools_directory
        )
        if model is not None and not labels.held_out.fingerprints:
            input_diagnostics.insert(0, NO_HELD_OUT_IMAGES)
        diagnostics: list[Diagnostic] = []
        if unknown_count := labels.unknown_held_out_count:
            message = (
                f'{unknown_count:,} held-out images of the run are missing, and are matched only '
                'by name; pass them with --held-out.'
            )
            diagnostics.append(Diagnostic('missing-held-out-images', Severity.WARNING, message))
        if (labels.held_out.fingerprints or unknown_count) and frames['images']:
            frames, diagnostics = drop_held_out(frames, labels.held_out)

        selected = list(
            islice(
                iter_selected_frames(frames, labels, FeatureExtractor(detector), diagnostics), count
            )
        )
        if 0 < len(selected) < count:
            message = f'Only {len(selected):,} frames are usable and not near-duplicates.'
            diagnostics.append(Diagnostic('too-few-frames', Severity.WARNING, message))
        notes = format_diagnostics(input_diagnostics, MAX_REPORTED_FILES)
        notes += format_diagnostics(diagnostics)
        if not selected:
            message = f'{describe_sources(sources)}: every frame is unusable, labelled or held out.'
            raise MMPolypError(' '.join([message, *notes[-3:]]))

        writer = FrameWriter(frames, detector, staging_directory / IMAGE_DIRECTORY_NAME)
        suggested = [writer.write(frame) for frame in track_progress(selected, 'Writing images')]
        write_outputs(staging_directory, suggested, _merge_classes(detector, labels))
        _replace_outputs(staging_directory, output_directory)
    return Suggestions(suggested, len(frames['images']), notes)


def _check_paths(
    sources: Sequence[Path], label_sources: Sequence[Path], output_directory: Path
) -> None:
    if not sources:
        raise MMPolypError('source is empty; pass at least one source of frames')
    resolved_output = output_directory.resolve()
    for path in (*sources, *label_sources):
        if not path.exists():
            raise MMPolypError(f'{path}: no such file or directory')
        resolved = path.resolve()
        if resolved_output.is_relative_to(resolved) or resolved.is_relative_to(resolved_output):
            raise MMPolypError(
                f'{output_directory} and the input {path} overlap; choose another --out'
            )
    # Tools such as LabelMe save annotations beside the images, in a directory that is replaced.
    for path in (output_directory / IMAGE_DIRECTORY_NAME).glob('[!.]*'):
        origin = FrameOrigin.from_file_name(path.name)
        if not (origin and origin.file_name == path.name) and path.name != 'Thumbs.db':
            raise MMPolypError(f'{path} was not written by suggest; choose another --out')


@contextmanager
def _create_work_directories(output_directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield temporary directories for pools and for staged outputs.

    After an interruption the pools are kept, so that the next run resumes them.
    """
    work_directory = output_directory / WORK_DIRECTORY_NAME
    staging_directory = work_directory / 'draft'
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield work_directory / 'pools', staging_directory
    except MMPolypError:
        shutil.rmtree(work_directory)
        raise
    shutil.rmtree(work_directory)


def _merge_classes(detector: Detector | None, labels: ExistingLabels) -> list[str]:
    """Return the distinct class names of the detector and the labels, in their first spelling."""
    names = [*(detector.classes if detector else ()), *labels.classes] or [DEFAULT_CLASS]
    names_by_key: dict[str, str] = {}
    for name in names:
        names_by_key.setdefault(normalise_class_name(name), name)
    return list(names_by_key.values())


def _replace_outputs(staging_directory: Path, output_directory: Path) -> None:
    """Move the staged outputs to ``output_directory``, and previous ones out of it."""
    backup_directory = Path(tempfile.mkdtemp(dir=staging_directory))
    for name in OUTPUT_NAMES:
        if (output_directory / name).exists():
            (output_directory / name).rename(backup_directory / name)
        (staging_directory / name).rename(output_directory / name)
