"""Detections as column arrays, which take a tenth of the memory of COCO's dictionaries."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from mmpolyp.structures.box_formats import BoxFormat
from mmpolyp.structures.coco import Coco
from mmpolyp.utils.errors import MMPolypError

_BATCH_SIZE = 256  # larger batches outlive the CPU cache and trigger garbage collection
_FILE_NAME_KEYS = ('file_name', 'filename', 'image_path', 'img_path')


class IdColumn:
    """One id field of many annotations, such as ``image_id``, as indices into its distinct values.

    Args:
        key: The name of the field.
        source: The file to name in errors.
    """

    def __init__(self, key: str, source: object) -> None:
        self.key, self.source = key, source
        self._index_by_id: dict[Any, int] = {}
        self._indices = array('i')

    def extend(self, annotations: Sequence[dict[str, Any]]) -> 'IdColumn':
        """Append the ids of ``annotations``, and return this column."""
        key, index_by_id = self.key, self._index_by_id
        ids = [annotation.get(key) for annotation in annotations]
        try:
            for id_ in dict.fromkeys(ids):
                index_by_id.setdefault(id_, len(index_by_id))
        except TypeError:
            raise MMPolypError(f'{self.source}: each {key} must be a number or a string') from None
        self._indices.fromlist(list(map(index_by_id.__getitem__, ids)))
        return self

    @property
    def unique_ids(self) -> set[Any]:
        """The distinct ids."""
        return set(self._index_by_id)

    def map_ids(
        self, mapping: Mapping[Any, int], mapping_name: str = 'the ground truth'
    ) -> np.ndarray:
        """Return ``mapping[id]`` for each annotation. An id that is not in it is an error."""
        try:
            values = np.array([mapping[id_] for id_ in self._index_by_id], np.int32)
        except KeyError as error:
            raise MMPolypError(
                f'{self.source}: a box has the {self.key} {error}, '
                f'which {mapping_name} does not list'
            ) from None
        return values[np.asarray(self._indices)]


class ResultTable:
    """Validated COCO results in their original order, consumed from an iterable in batches.

    Attributes:
        file_names: (image id, file name) pairs, for the detectors that write both.
    """

    def __init__(self, annotations: Iterable[dict[str, Any]], source: object) -> None:
        self.image_ids = IdColumn('image_id', source)
        self.category_ids = IdColumn('category_id', source)
        self.file_names: set[tuple[Any, str]] = set()
        self._source = source
        self._xywh, self._scores = array('d'), array('d')  # unlike NumPy's, they grow in place
        self.extend(annotations)

    @property
    def xywh(self) -> np.ndarray:
        """The boxes, of shape ``(n, 4)``."""
        return np.asarray(self._xywh).reshape(-1, 4)

    @property
    def scores(self) -> np.ndarray:
        """The scores, from 0 to 1."""
        return np.asarray(self._scores)

    def extend(self, annotations: Iterable[dict[str, Any]]) -> None:
        """Validate and append results."""
        iterator, source = iter(annotations), self._source
        while batch := list(islice(iterator, _BATCH_SIZE)):
            self._xywh.frombytes(extract_xywh(batch, source).tobytes())
            scores = extract_numbers(batch, 'score', (), source)
            if len(invalid := scores[(scores < 0) | (scores > 1)]):
                raise MMPolypError(f'{source}: a score is {invalid[0]:g}; it must be from 0 to 1')
            self._scores.frombytes(scores.tobytes())
            self.image_ids.extend(batch)
            self.category_ids.extend(batch)
            for key in batch[0].keys() & _FILE_NAME_KEYS:
                self.file_names |= {
                    (entry.get('image_id'), str(entry[key])) for entry in batch if key in entry
                }

    def rank_rows(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the row indices by descending score, without those whose image index is -1."""
        order = np.lexsort((image_indices, -self.scores))
        return order[image_indices[order] >= 0]

    @classmethod
    def from_results(
        cls, results: 'Iterable[dict[str, Any]] | ResultTable', source: object
    ) -> 'ResultTable':
        """Convert ``results`` to a table, unless they are one already."""
        return results if isinstance(results, ResultTable) else cls(results, source)


DetectionResults = Coco | list[dict[str, Any]] | ResultTable


@dataclass(frozen=True)
class RankedDetections:
    """Detections by descending score, with the image indices and labels of a ``GroundTruth``."""

    image_indices: np.ndarray
    labels: np.ndarray
    xywh: np.ndarray
    scores: np.ndarray

    @classmethod
    def from_table(
        cls, table: ResultTable, rows: np.ndarray, image_indices: np.ndarray, labels: np.ndarray
    ) -> 'RankedDetections':
        """Select ``rows`` of ``table`` and of the two arrays, which ``rank_rows`` returned."""
        return cls(image_indices[rows], labels[rows], table.xywh[rows], table.scores[rows])

    def __getitem__(self, index: slice | np.ndarray) -> 'RankedDetections':
        return RankedDetections(
            self.image_indices[index], self.labels[index], self.xywh[index], self.scores[index]
        )


def extract_xywh(annotations: Sequence[dict[str, Any]], source: object) -> np.ndarray:
    """Return each ``bbox`` as a row. It must be four finite numbers with a non-negative size."""
    xywh = extract_numbers(annotations, 'bbox', (4,), source)
    if (xywh[:, 2:] < 0).any():
        raise MMPolypError(
            f'{source}: a bbox has a negative size; it must be {BoxFormat.XYWH.value}'
        )
    return xywh


def extract_numbers(
    annotations: Sequence[dict[str, Any]], key: str, shape: tuple[int, ...], source: object
) -> np.ndarray:
    """Return the field ``key`` as an array of shape ``(n, *shape)``. It must be finite."""
    try:
        values = np.array([annotation[key] for annotation in annotations], float)
        if np.isfinite(values).all():
            return values.reshape(len(annotations), *shape)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    expected = 'four finite numbers' if shape else 'a finite number'
    raise MMPolypError(f'{source}: every box needs a "{key}" that is {expected}')
