"""Reservoir sampling of a source's dropped frames, for the contact sheet of a pool."""

import random
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from mmpolyp.data.curation.source_frame import SourceFrame
from mmpolyp.data.fov.frame_quality import THUMBNAIL_SIZE
from mmpolyp.data.fov.redaction import redact_text
from mmpolyp.data.io.images import read_image, write_image
from mmpolyp.data.pool.source_records import SourceRecord
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.resizing import resize_image

MAX_EXAMPLES = 10  # for each reason
_REDACTION_SIZE = (256, 256)  # any text that is legible in a thumbnail is large at this size
_JPEG_QUALITY = 85


class DroppedExamples:
    """A reservoir of dropped frames for each reason, stored as one row of thumbnails."""

    def __init__(self) -> None:
        self._reservoirs: dict[str, list[tuple[int, np.ndarray]]] = defaultdict(list)
        self._rng = random.Random(0)

    @classmethod
    def from_record(cls, record: SourceRecord, pool_directory: Path) -> 'DroppedExamples':
        """Load the examples that a previous pass saved."""
        examples = cls()
        thumbnails = load_thumbnails(record, pool_directory)
        for (reason, index), thumbnail in zip(record.dropped_examples, thumbnails, strict=False):
            examples._reservoirs[reason].append((index, thumbnail))
        return examples

    def add(self, frame: SourceFrame, reason: str, thumbnail: np.ndarray, drop_count: int) -> None:
        """Sample ``frame``, which is the ``drop_count``-th frame dropped for ``reason``."""
        reservoir = self._reservoirs[reason]
        slot = len(reservoir) if len(reservoir) < MAX_EXAMPLES else self._rng.randrange(drop_count)
        if slot >= MAX_EXAMPLES:
            return
        if reason in ('near-copy', 'blurred') and frame.image is not None:
            image = frame.redactor.find_fov(frame.image).crop(frame.image, _REDACTION_SIZE)
        else:  # it may show a face or a form, so only its coarse colours are kept
            image = cv2.resize(thumbnail, (6, 6), interpolation=cv2.INTER_AREA)
        reservoir[slot : slot + 1] = [(frame.index, image)]

    def save(self, record: SourceRecord, pool_directory: Path) -> None:
        """Write the redacted thumbnails, and set ``record.dropped_examples``."""
        examples = [
            (reason, index, image)
            for reason, reservoir in self._reservoirs.items()
            for index, image in reservoir
        ]
        record.dropped_examples = [(reason, index) for reason, index, _ in examples]
        if examples:
            row = np.hstack(
                [resize_image(redact_text(image), THUMBNAIL_SIZE) for *_, image in examples]
            )
            write_image(record.get_examples_path(pool_directory), row, _JPEG_QUALITY)


def load_thumbnails(record: SourceRecord, pool_directory: Path) -> list[np.ndarray]:
    """Load the thumbnails of ``record.dropped_examples``; none if their file is unreadable."""
    with suppress(MMPolypError):
        row, width = read_image(record.get_examples_path(pool_directory)), THUMBNAIL_SIZE[0]
        return [row[:, left : left + width].copy() for left in range(0, row.shape[1], width)]
    return []
