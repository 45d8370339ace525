"""The validation set on which export selects cropping, precision and the score threshold."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmpolyp.data.fov.field_of_view import get_frame_size
from mmpolyp.data.fov.network_input import NetworkInput, find_input_region
from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.evaluation.metrics import measure
from mmpolyp.inference.frame_detector import FrameDetector
from mmpolyp.inference.outputs.result_files import to_coco_annotations, to_coco_categories
from mmpolyp.structures.coco import load_coco, normalise_class_name
from mmpolyp.structures.coco_sets import sample_evenly
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike
from mmpolyp.utils.progress import track_progress

CocoResults = list[dict[str, Any]]


class ValidationSet:
    """At most ``max_images`` evenly spaced images of a COCO file.

    Attributes:
        ground_truth: The COCO data of these images, with category ids in the order of ``classes``.

    Raises:
        MMPolypError: If the file has no images, or has a box whose class is not in ``classes``.
    """

    def __init__(self, path: PathLike, classes: list[str], max_images: int) -> None:
        coco = load_coco(path)
        if not coco['images']:
            raise MMPolypError(f'{path}: contains no images')
        category_ids = {normalise_class_name(name): index + 1 for index, name in enumerate(classes)}
        names = {category['id']: category['name'] for category in coco['categories']}
        images = sample_evenly(coco['images'], max_images)
        image_ids, annotations = {image['id'] for image in images}, []
        for annotation in coco['annotations']:
            name = names[annotation['category_id']]
            if normalise_class_name(name) not in category_ids:
                raise MMPolypError(
                    f"{path}: class {name!r} is not among the model's classes {classes}"
                )
            if annotation['image_id'] in image_ids:
                annotations.append(
                    annotation | {'category_id': category_ids[normalise_class_name(name)]}
                )
        self.path = path
        self.ground_truth = coco | {'images': images, 'annotations': annotations}
        self.ground_truth['categories'] = to_coco_categories(classes)

    def sample_inputs(self, preprocess: NetworkInput, max_count: int) -> Iterator[np.ndarray]:
        """Yield up to ``max_count`` preprocessed images; only positive ones, if there are any.

        Negative frames give smaller activations, so int8 ranges calibrated on them would clip the
        features of a lesion.
        """
        records = self.ground_truth['images']
        positive_ids = {annotation['image_id'] for annotation in self.ground_truth['annotations']}
        positive_records = [record for record in records if record['id'] in positive_ids]
        records = sample_evenly(positive_records or records, max_count)
        for _, image in iter_coco_images(self.path, records):
            yield preprocess(image)[0]

    def has_croppable_images(self) -> bool:
        """Return whether cropping to the field of view changes any image."""
        images = (image for _, image in iter_coco_images(self.path, self.ground_truth['images']))
        return any(find_input_region(image) != (0, 0, *get_frame_size(image)) for image in images)

    def evaluate_detector(self, detector: FrameDetector) -> tuple[CocoResults, float | None]:
        """Return the detector's COCO results and their AP, which is None without any gt box."""
        results, records = [], self.ground_truth['images']
        for record, image in track_progress(
            iter_coco_images(self.path, records), 'Validating', len(records)
        ):
            results += to_coco_annotations(record['id'], detector.predict_frame(image))
        evaluation = measure(self.ground_truth, results, resamples=0, truth_file=self.path)
        return results, evaluation.metrics['AP']
