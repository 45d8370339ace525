"""Converting boxes from an image's stored pixels to its EXIF orientation, in which it is read."""

import numpy as np

from mmpolyp.data.io.images import ImageHeader
from mmpolyp.data.labels.records import NORMALISED_SIZE, LabelledBox, LabelSet, Sample
from mmpolyp.structures.diagnostics import Diagnostic, Severity

# By EXIF orientation: whether x and y are mirrored, after the transposition in 5 to 8.
_MIRRORED_AXES = {2: (1, 0), 3: (1, 1), 4: (0, 1), 5: (0, 0), 6: (1, 0), 7: (1, 1), 8: (0, 1)}

ORIENTED_BOXES = Diagnostic(
    'oriented-boxes',
    Severity.WARNING,
    "Applied the image's EXIF orientation to boxes that were drawn without it",
)
ASSUMED_ORIENTATION = Diagnostic(
    'assumed-orientation',
    Severity.WARNING,
    'Assumed that the boxes were drawn with the EXIF orientation applied; if they miss their '
    'lesions, remove that tag from the images',
)


def apply_exif_orientations(label_set: LabelSet, headers: dict[Sample, ImageHeader]) -> None:
    """Convert the boxes that refer to stored pixels, in place.

    Where an image's own labels leave that open, it follows the other images if they all agree.
    """
    is_stored_by_sample = {
        sample: _is_in_stored_pixels(sample, header)
        for sample, header in headers.items()
        if sample.boxes and header.orientation in _MIRRORED_AXES
    }
    evidence = set(is_stored_by_sample.values()) - {None}
    # A tool that states the stored size beside displayed boxes does so for every image.
    misstated = [
        sample
        for sample, is_stored in is_stored_by_sample.items()
        if is_stored and _is_inside_only_if_transposed(sample)
    ]
    for sample, is_stored in is_stored_by_sample.items():
        header = headers[sample]
        size = sample.size if sample.size and min(sample.size) > 0 else header.stored_size
        if is_stored is None and len(evidence) != 1:
            label_set.diagnostics.append(ASSUMED_ORIENTATION.with_path(sample.image))
        elif is_stored or (is_stored is None and evidence == {True}):
            sample.size = size[::-1] if header.is_transposed else size
            if not misstated:
                sample.boxes = [_transform_box(box, sample.size, header) for box in sample.boxes]
                label_set.diagnostics.append(ORIENTED_BOXES.with_path(sample.image))


def _is_in_stored_pixels(sample: Sample, header: ImageHeader) -> bool | None:
    """Compare the declared size with the stored one. Return None if it fits both orientations."""
    width, height = sample.size or NORMALISED_SIZE
    stored_width, stored_height = header.stored_size
    agreement = (width - height) * (stored_width - stored_height)
    return agreement > 0 if agreement and width and height and header.is_transposed else None


def _is_inside_only_if_transposed(sample: Sample) -> bool:
    extent = np.max([box[2:4] for box in sample.boxes], axis=0)
    limit = np.array(sample.size) * 1.05  # a box may be drawn slightly outside its image
    return bool((extent > limit).any() and (extent <= limit[::-1]).all())


def _transform_box(box: LabelledBox, size: tuple[int, int], header: ImageHeader) -> LabelledBox:
    """Return ``box`` in the displayed image, whose width and height are ``size``."""

    def transform_points(coordinates: tuple[float, ...]) -> np.ndarray:
        points = np.reshape(coordinates, (-1, 2))[:, :: -1 if header.is_transposed else 1]
        return np.where(_MIRRORED_AXES[header.orientation], size - points, points)

    x1, y1, x2, y2 = np.sort(transform_points(box[:4]), axis=0).ravel().tolist()
    polygons = tuple(tuple(transform_points(polygon).ravel().tolist()) for polygon in box.polygons)
    return box._replace(x1=x1, y1=y1, x2=x2, y2=y2, polygons=polygons)
