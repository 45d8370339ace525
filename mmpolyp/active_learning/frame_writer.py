"""Writing the selected frames: cropped, redacted, pseudonymised, and with pre-annotated boxes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmpolyp.active_learning.selection import SelectedFrame
from mmpolyp.data.fov.field_of_view import get_frame_size
from mmpolyp.data.fov.redaction import RecordingRedactor, RedactedImage, Redactor
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.data.labels.records import LabelledBox
from mmpolyp.data.labels.suggested_frames import encode_boxes
from mmpolyp.inference.frame_detector import FrameDetector
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import sample_evenly
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.resizing import Size

MAX_IMAGE_SIZE = 1024  # of the longer edge, in pixels
_JPEG_QUALITY = 92
_REDACTION_SAMPLE_COUNT = 8  # frames of a recording from which its text regions are detected
_HIGH_NOVELTY, _MEDIUM_NOVELTY = 0.6, 0.3


@dataclass(frozen=True, kw_only=True)
class SuggestedFrame:
    """An image in ``images/``, with its origin and its model-labelled boxes.

    Attributes:
        name: The file name in ``images/``.
        size: The (width, height) of that image, to which ``boxes`` refer.
        reason: Why the frame was selected, in one to three sentences.
        source: The user's name for the recording or image.
        source_file: The image file that was read.
        frame: The frame index in the recording; None for a still.
        time: The seconds since the start of the recording, if known.
    """

    name: str
    size: Size
    reason: str
    boxes: list[LabelledBox]
    scores: list[float]
    source: str
    source_file: Path
    patient: str | None
    frame: int | None
    time: float | None


class FrameWriter:
    """Writes images of the dataset ``frames`` to ``output_directory``, with text redacted."""

    def __init__(
        self, frames: Coco, detector: FrameDetector | None, output_directory: Path
    ) -> None:
        self.detector, self.output_directory = detector, output_directory
        self.images_by_video = defaultdict(list)
        for image in frames['images']:
            self.images_by_video[image.get('video_id')].append(image)

    def write(self, selected: SelectedFrame) -> SuggestedFrame:
        """Write one frame, and return its description."""
        record, origin, proposal, score = selected
        image = read_image(record['file_name'])
        predictions = self._predict(image, score if proposal.uncertainty else 1)
        redacted = self._build_redactor(record, image)(image, MAX_IMAGE_SIZE, predictions[0])
        boxes, scores = _map_predictions(*predictions, redacted)
        origin = origin._replace(boxes=encode_boxes(boxes, get_frame_size(redacted.image)))
        write_image(self.output_directory / origin.file_name, redacted.image, _JPEG_QUALITY)
        return SuggestedFrame(
            name=origin.file_name,
            size=get_frame_size(redacted.image),
            reason=_describe_selection(selected),
            boxes=boxes,
            scores=scores,
            source=record['source'],
            source_file=Path(record['file_name']),
            patient=record.get('patient'),
            frame=origin.frame,
            time=record.get('time'),
        )

    def _build_redactor(self, record: dict, image: np.ndarray) -> Redactor:
        if record.get('video_id') is None:
            return Redactor()
        records = sample_evenly(self.images_by_video[record['video_id']], _REDACTION_SAMPLE_COUNT)
        samples = _load_readable_images(records)
        return RecordingRedactor([sample for sample in samples if sample.shape == image.shape])

    def _predict(
        self, image: np.ndarray, max_threshold: float
    ) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Return the boxes, scores and class names of the detections in ``image``.

        Args:
            max_threshold: Caps the detector's threshold, to include the box that it is unsure of.
        """
        if self.detector is None:
            return np.zeros((0, 4)), np.zeros(0), []
        threshold = min(self.detector.threshold, max_threshold)
        corners, scores, labels = self.detector.predict_frame(image, threshold)
        return corners, scores, [self.detector.classes[label] for label in labels]


def _map_predictions(
    corners: np.ndarray, scores: np.ndarray, names: list[str], redacted: RedactedImage
) -> tuple[list[LabelledBox], list[float]]:
    """Return the boxes that lie in ``redacted``, in its coordinates, and their scores."""
    corners = redacted.map_to_image(corners).clip(0, get_frame_size(redacted.image) * 2).round(1)
    boxes, kept_scores = [], []
    for (x1, y1, x2, y2), score, name in zip(corners.tolist(), scores, names, strict=True):
        box = LabelledBox(x1, y1, x2, y2, name)
        if not box.is_degenerate:
            boxes.append(box)
            kept_scores.append(round(float(score), 3))
    return boxes, kept_scores


def _describe_selection(selected: SelectedFrame) -> str:
    """Explain to the annotator why a frame was selected."""
    proposal = selected.proposal
    if proposal.uncertainty:
        sentences = [f'The model is uncertain (score {selected.score:.2f}).']
    else:
        sentences = ['Selected for diversity.']
    if proposal.novelty > _HIGH_NOVELTY:
        similarity = 'Low'
    else:
        similarity = 'Medium' if proposal.novelty > _MEDIUM_NOVELTY else 'High'
    sentences.append(f'{similarity} similarity to the labelled and selected images.')
    if not proposal.patient_selection_count:
        sentences.append('The first frame of its patient or scene.')
    return ' '.join(sentences)


def _load_readable_images(records: Sequence[dict]) -> list[np.ndarray]:
    images = []
    for record in records:
        with suppress(MMPolypError):
            images.append(read_image(record['file_name']))
    return images
