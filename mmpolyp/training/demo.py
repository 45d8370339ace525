"""Running ``fit`` offline on synthetic clips: ``mmpolyp demo``."""

from pathlib import Path
from typing import Any

from mmpolyp.data.io.images import write_image
from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.inference.detector import Detector
from mmpolyp.structures.coco import load_coco
from mmpolyp.training.fit.workflow import fit
from mmpolyp.training.result_cache import RESULT_FILE, run_cached
from mmpolyp.utils.files import PathLike, lock_output_directory
from mmpolyp.visualization.drawing import (
    DETECTION_COLOUR,
    GT_COLOUR,
    draw_boxes,
    make_contact_sheet,
)

CONTACT_SHEET_FILE = 'detections.jpg'
TILE_COUNT = 12
INPUT_SIZE = 160  # the synthetic lesions are large


def _write_demo_clips(directory: Path) -> None:
    """Write one subdirectory of clips each for ``--labelled``, ``--test`` and ``--clean``."""
    write_clips(directory / 'labelled', 16, 100, seed=1, jpeg=True, every=8)
    write_clips(directory / 'test', 4, 100, seed=2)
    write_clips(directory / 'clean', 3, 100, seed=4, classes=())
    (directory / 'clean' / 'labels.json').unlink()


def _write_contact_sheet(model_directory: Path, gt_path: Path, output_path: Path) -> None:
    """Draw the ground truth and the detections on evenly spaced frames that show a lesion."""
    coco, detector, tiles = load_coco(gt_path), Detector(model_directory), []
    gt_boxes: dict[int, list] = {}  # by image id
    for annotation in coco['annotations']:
        x, y, width, height = annotation['bbox']
        gt_boxes.setdefault(annotation['image_id'], []).append((x, y, x + width, y + height))
    positives = [record for record in coco['images'] if record['id'] in gt_boxes]
    selected = positives[:: len(positives) // TILE_COUNT][:TILE_COUNT]
    for record, image in iter_coco_images(gt_path, selected):
        boxes, scores, _ = detector(image)
        image = draw_boxes(image, gt_boxes[record['id']], GT_COLOUR)
        tiles.append(
            draw_boxes(image, boxes, DETECTION_COLOUR, [f'{score:.2f}' for score in scores])
        )
    captions = ['synthetic; green: ground truth'] * TILE_COUNT
    write_image(output_path, make_contact_sheet(tiles, captions, column_count=4))


def run_demo(
    output_directory: PathLike, minutes: float | None = None, start_time: float | None = None
) -> dict[str, Any]:
    """Write synthetic clips, a run of ``fit`` on them and a contact sheet; return the metrics.

    Args:
        minutes: An optional time limit, counted from the ``time.monotonic()`` value ``start_time``.
    """
    clips_directory, run_directory = Path(output_directory, 'clips'), Path(output_directory, 'run')
    is_previous_demo = (clips_directory / RESULT_FILE).exists()
    with lock_output_directory(
        output_directory, 'demo', [CONTACT_SHEET_FILE], overwrite=is_previous_demo
    ):
        run_cached(clips_directory, lambda: _write_demo_clips(clips_directory))
        metrics = fit(
            clips_directory / 'labelled',
            run_directory,
            clean=clips_directory / 'clean',
            test=clips_directory / 'test',
            weights='random',
            recipe='short',
            size=INPUT_SIZE,
            minutes=minutes,
            started=start_time,
        )
        gt_path = clips_directory / 'test' / 'labels.json'
        _write_contact_sheet(
            run_directory / 'model', gt_path, Path(output_directory, CONTACT_SHEET_FILE)
        )
    return metrics
