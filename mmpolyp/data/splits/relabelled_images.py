"""Finding the images that are labelled in more than one source."""

from collections.abc import Sequence

import numpy as np

from mmpolyp.data.splits.groups import ImageFingerprints, Link


def find_relabelled_images(
    fingerprints: ImageFingerprints, duplicates: Sequence[Link], source_indices: Sequence[int]
) -> dict[int, int]:
    """Map the index of each image that a later source labels again to the index of its replacement.

    An image replaces at most one image of each previous source: the most similar one, and never a
    video frame with a different ``frame_id``.

    Args:
        source_indices: The source of each image, in non-decreasing order.
    """
    images, vectors = fingerprints.images, fingerprints.by_index
    # For very many duplicates the search returns only some pairs, so identical images are added.
    last_indices: dict[tuple, int] = {}
    pairs = list(duplicates)
    for index in sorted(vectors):
        key = vectors[index].tobytes(), images[index].get('frame_id')
        pairs.append((last_indices.get(key, index), index))
        last_indices[key] = index

    candidates = []
    for old_index, new_index in pairs:
        frame_ids = {images[index].get('frame_id') for index in (old_index, new_index)} - {None}
        if source_indices[old_index] < source_indices[new_index] and len(frame_ids) < 2:
            cosine = float(np.vdot(vectors[old_index], vectors[new_index]))
            candidates.append((cosine, old_index, new_index))
    replacements: dict[int, int] = {}
    used_keys = set()
    for _, old_index, new_index in sorted(candidates, reverse=True):
        if (
            old_index not in replacements
            and (new_index, source_indices[old_index]) not in used_keys
        ):
            replacements[old_index] = new_index
            used_keys.add((new_index, source_indices[old_index]))
    return replacements
