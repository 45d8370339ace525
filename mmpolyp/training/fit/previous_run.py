"""The run or model that ``fit --from`` continues: its weights, and the splits of its images.

``evaluate`` also looks up those splits, so importing this module does not load torch.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmpolyp.data.labels.transforms.class_mapping import ClassMapping, map_class_name
from mmpolyp.data.splits.assignment import SPLITS, SplitAssignment
from mmpolyp.data.splits.held_out import HeldOut, iter_match_masks
from mmpolyp.inference.model_directory import (
    IMAGE_CHECKSUMS_FILE,
    METADATA_FILE,
    TRAINABLE_WEIGHTS_FILE,
    WEIGHTS_FILES,
    ModelMetadata,
    load_model,
)
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    merge_coco_datasets,
    select_coco_subset,
    strip_coco_labels,
)
from mmpolyp.training.result_cache import RESULT_FILE
from mmpolyp.training.run_directory import (
    HISTORY_DIRECTORY,
    LARGE_MODEL_DIRECTORY,
    RUN_RECORD_FILE,
    list_history_files,
    locate_model,
)
from mmpolyp.training.seen_images import SeenImages, compute_checksums, save_with_fingerprints
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, read_json

if TYPE_CHECKING:
    from torch import Tensor

# Part of the format of metrics.json, which records these conditions only as entries of ``notes``.
# Stored runs are recognised by the exact text, so it must not be reworded.
CHECKSUMS_ONLY_NOTE = (
    '--from: A model folder knows only the labelled files that it has seen. Other images of their '
    'patients, and its unlabelled frames, may be among the test images; its run would tell.'
)
UNKNOWN_IMAGES_NOTE = (
    '--from: This model does not say which images it has seen. If test images are among them, the '
    'figures are too good.'
)
MISSING_IMAGES_NOTE = (
    '--from: This run is of an older release, and its images have moved, so they are known only '
    'by checksum and name. Edited copies of them may be among the test images.'
)


@dataclass(frozen=True)
class PreviousRun:
    """A trained model, and the run of ``fit`` that contains it, if there is one."""

    model_directory: Path
    run_directory: Path | None
    metadata: ModelMetadata

    @classmethod
    def from_path(cls, path: PathLike) -> 'PreviousRun':
        """Open a finished run's directory, or a model directory."""
        path = Path(path).resolve()
        model_directory, run_directory = locate_model(path)
        if not (model_directory / METADATA_FILE).exists():
            raise MMPolypError(f'{path}: --from takes a finished run of fit, or a model directory')
        return cls(model_directory, run_directory, load_model(model_directory)[0])

    def open_large_model(self) -> 'PreviousRun | None':
        """Return the run's exported teacher, or None if it has none."""
        directory = self.run_directory and self.run_directory / LARGE_MODEL_DIRECTORY
        if directory and (directory / METADATA_FILE).exists():
            return self.from_path(directory)
        return None

    @cached_property
    def weights_path(self) -> Path:
        """The trainable weights in the model directory, or else the best stage's checkpoint."""
        from mmpolyp.training import jobs

        for name in (TRAINABLE_WEIGHTS_FILE, WEIGHTS_FILES['torch']):
            if (self.model_directory / name).exists():
                return self.model_directory / name
        directory = self.run_directory or self.model_directory
        ap_by_checkpoint = {
            jobs.find_last_checkpoint(path.parents[1]): read_json(path)['result']['AP']
            for path in directory.glob(f'stages/*/on_val/{RESULT_FILE}')
            if path.parents[1].name != 'teacher' and jobs.has_checkpoint(path.parents[1])
        }
        if not ap_by_checkpoint:
            raise MMPolypError(
                f'{self.model_directory} has no {TRAINABLE_WEIGHTS_FILE} to train from; '
                'pass its run directory, or export its checkpoint again'
            )
        return max(ap_by_checkpoint, key=ap_by_checkpoint.__getitem__)

    def read_value(self, file_name: str, key: str) -> Any:
        """Return ``key`` of a JSON file in the run directory, or None if either is missing."""
        path = self.run_directory and self.run_directory / file_name
        return read_json(path).get(key) if path and path.exists() else None

    def rename_class(self, name: str, changes: ClassMapping) -> str | None:
        """Apply to one of the model's classes those ``changes`` that its run has not applied.

        Returns:
            The new name, or None if the class is dropped.
        """
        applied = (self.read_value(RUN_RECORD_FILE, 'classes') or {}).items()
        pending = dict(change for change in changes.items() if change not in applied)
        return map_class_name(name, pending)

    def load_weights(self) -> dict[str, 'Tensor']:
        """Load the whole detector's state dict."""
        from mmpolyp.checkpoints.contents import extract_state_dict
        from mmpolyp.checkpoints.reader import read_checkpoint

        return extract_state_dict(read_checkpoint(self.weights_path))

    @cached_property
    def seen_images(self) -> SeenImages:
        """Each split's labelled images, in this run and all that it continues."""
        seen = SeenImages.load(self.model_directory)
        if self.run_directory and not (self.model_directory / IMAGE_CHECKSUMS_FILE).exists():
            seen.add_run(self.run_directory / 'data')
        return seen

    @property
    def checksums(self) -> dict[str, set[str]]:
        """The checksums of ``seen_images``, by split."""
        return self.seen_images.checksums

    def get_new_image_mask(self, coco: Coco) -> list[bool]:
        """Return, for each image, whether the model was not trained on it."""
        return [checksum not in self.checksums['train'] for checksum in compute_checksums(coco)]

    def load_negatives(self) -> Coco | None:
        """Return the negative training and validation frames that still exist, if there are any.

        The result is None unless the run was trained with ``--clean`` frames.
        """
        if not self.read_value('data/clean.json', 'images'):
            return None
        coco = merge_coco_datasets(
            [
                load_coco_with_absolute_paths(Path(self.run_directory or '', 'data', name))
                for name in ('val.json', 'clean.json')
            ]
        )
        lesion_image_ids = {box['image_id'] for box in coco['annotations']}
        images = [
            image
            for image in coco['images']
            if image['id'] not in lesion_image_ids and Path(image['file_name']).exists()
        ]
        return select_coco_subset(coco, images) if images else None

    def get_leakage_notes(self) -> list[str]:
        """Return warnings that the model's images are not fully known. Later runs inherit them."""
        if not self.image_sets:
            return [CHECKSUMS_ONLY_NOTE if any(self.checksums.values()) else UNKNOWN_IMAGES_NOTE]
        stored_notes = self.read_value('metrics.json', 'notes') or ()
        notes = [
            note for note in stored_notes if note in (CHECKSUMS_ONLY_NOTE, UNKNOWN_IMAGES_NOTE)
        ]
        images = (image for _, coco in self.image_sets for image in coco['images'])
        if not all(
            {'fingerprint', 'time'} & i.keys() or Path(i['file_name']).exists() for i in images
        ):
            notes.append(MISSING_IMAGES_NOTE)
        return notes

    @cached_property
    def image_sets(self) -> list[tuple[str, Coco]]:
        """Pairs of a split and images without labels, from this run and all that it continues.

        An image occurs once in each split that had it.
        """
        image_sets, listed = [], set[tuple]()
        for split, path in self._iter_coco_paths():
            coco = load_coco_with_absolute_paths(path)
            # After a move, one path may have belonged to different images in different runs.
            keys = [(split, i['file_name'], i.get('fingerprint')) for i in coco['images']]
            images = [i for i, key in zip(coco['images'], keys, strict=True) if key not in listed]
            listed.update(keys)
            if images:
                image_sets.append((split, select_coco_subset(strip_coco_labels(coco), images)))
        return image_sets

    def _iter_coco_paths(self) -> Iterator[tuple[str, Path]]:
        if self.run_directory is None:
            return
        data_directory = self.run_directory / 'data'
        # Read from metrics.json, since users delete the large checkpoints. Format 1 lists only
        # the stages, of which all but the first use the pool.
        used_pool = self.read_value('metrics.json', 'used_unlabelled')
        if used_pool is None:
            used_pool = len(self.read_value('metrics.json', 'stages') or ()) != 1
        train_names = ['train', 'clean', *['unlabelled'] * used_pool]
        for split, names in (('train', train_names), ('val', ['val']), ('test', ['test'])):
            paths = [data_directory / f'{name}.json' for name in names]
            paths += list_history_files(data_directory, split)
            yield from ((split, path) for path in paths if path.exists())

    def save_history(self, data_directory: Path) -> None:
        """Save ``image_sets`` in the ``data_directory`` of the run that continues this one."""
        for index, (split, coco) in enumerate(self.image_sets):
            path = data_directory / HISTORY_DIRECTORY / f'{split}-{index}.json'
            save_with_fingerprints(path, coco, data_directory)

    def index_splits(self, match_names: bool) -> dict[str, HeldOut]:
        """Index each split's images, patients and recordings."""
        split_indices = {split: self.seen_images.index_split(split) for split in SPLITS}
        for split, coco in self.image_sets:
            split_indices[split] |= HeldOut.from_coco(coco, match_names, require_files=False)
        return split_indices

    def lookup_splits(self, coco: Coco, split_indices: dict[str, HeldOut]) -> SplitAssignment:
        """Map image indices to the split that the image, or else its patient or video, was in.

        Args:
            split_indices: The result of ``index_splits``. If several match, 'train' has priority.
        """
        checksums, splits = compute_checksums(coco), {}
        masks = iter_match_masks(coco, [split_indices[split] for split in SPLITS])
        for split, is_related in reversed(list(zip(SPLITS, masks, strict=True))):
            splits.update(dict.fromkeys(np.flatnonzero(is_related).tolist(), split))
        for split in reversed(SPLITS):
            splits.update(
                (index, split)
                for index, checksum in enumerate(checksums)
                if checksum in self.checksums[split]
            )
        return splits


def save_image_checksums(
    model_directory: Path, data_directory: Path, previous_run: PreviousRun | None
) -> None:
    """Write ``seen.json``, so that ``--from`` can continue the model without its run directory."""
    seen = copy.deepcopy(previous_run.seen_images) if previous_run else SeenImages()
    seen.add_run(data_directory)
    seen.save(model_directory)
