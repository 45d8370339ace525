"""The provenance record of an image: what is known of its origin besides its names.

It is set once, where a file is read, and stored in the image and video entries of COCO files.
"""

import os
from dataclasses import dataclass
from typing import Any

from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import select_coco_subset

# The values of ``labelled_by``. REVIEW is a model's proposal that a person accepted or rejected.
# REVIEWER is a person's boxes from the review page, on a frame that a model's output selected.
PERSON, REVIEW, REVIEWER, MODEL = 'person', 'review', 'reviewer', 'model'


@dataclass(frozen=True, slots=True)
class Provenance:
    """The fields that accompany an image's ``patient``, ``video_id`` and ``frame_id``.

    Attributes:
        labelled_by: Only the labels of a ``PERSON`` may validate or test a model.
        patient_code: The pseudonym for the patient id that the file or its path states.
        source: The path of the recording or still that the image file was made from.
        recording_code: Identifies the recording by its content.
        fingerprints: The absolute path of the fingerprints of all frames of the recording.
    """

    labelled_by: str = PERSON
    patient_code: str | None = None
    source: str | None = None
    recording_code: str | None = None
    fingerprints: str | None = None

    @classmethod
    def from_coco(
        cls, image: dict[str, Any], video: dict[str, Any], directory: str = ''
    ) -> 'Provenance':
        """Read the entries of an image and of its video, from a COCO file in ``directory``."""
        fingerprints = video.get('fingerprints')
        return cls(
            image.get('labelled_by', PERSON),
            image.get('patient_code'),
            image.get('source'),
            video.get('recording_code'),
            fingerprints and os.path.abspath(os.path.join(directory, fingerprints)),
        )

    def to_coco(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the fields of the image's entry and of its video's entry, without defaults."""
        image = {
            'labelled_by': None if self.labelled_by == PERSON else self.labelled_by,
            'patient_code': self.patient_code,
            'source': self.source,
        }
        video = {'recording_code': self.recording_code, 'fingerprints': self.fingerprints}
        return _drop_empty_fields(image), _drop_empty_fields(video)


def _drop_empty_fields(fields: dict[str, str | None]) -> dict[str, str]:
    return {key: value for key, value in fields.items() if value}


def has_model_score(shape: dict[str, Any]) -> bool:
    """Return whether a box has a model's ``score``. Some tools give drawn boxes 0 or 1."""
    score = shape.get('score')
    return isinstance(score, float) and 0 < score < 1


def is_review_file(content: Any) -> bool:
    """Return whether parsed JSON was saved by the review page."""
    return isinstance(content, dict) and 'decisions' in content and 'mmpolyp_version' in content


def find_model_labelled_images(coco: Coco) -> dict[Any, str]:
    """Return ``labelled_by`` by image id, where the boxes or a review's ``decisions`` imply it."""
    reviewed = coco['images'] if is_review_file(coco) else ()
    labellers = {image['id']: REVIEW for image in reviewed}
    for annotation in coco['annotations']:
        if annotation.get('model_labelled'):
            labellers[annotation['image_id']] = REVIEW if annotation.get('confirmed') else MODEL
        elif has_model_score(annotation):
            labellers.setdefault(annotation['image_id'], REVIEW)
    return labellers


def is_model_labelled(image: dict[str, Any]) -> bool:
    """Return whether a model made the labels of an image, or selected it for a reviewer."""
    return image.get('labelled_by') in (REVIEW, REVIEWER, MODEL)


def drop_model_labelled(coco: Coco) -> Coco:
    """Return ``coco`` with only the images that may validate or test a model."""
    image_ids = find_model_labelled_images(coco)
    return select_coco_subset(
        coco, (i for i in coco['images'] if not (is_model_labelled(i) or i['id'] in image_ids))
    )
