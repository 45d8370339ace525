"""The images that ``suggest`` must exclude: the training set, and the held-out splits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mmpolyp.data.labels.importer import import_labels
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.data.splits.held_out import HeldOut, add_patient_ids
from mmpolyp.data.splits.name_parsing import NO_NAME_INFERENCE
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths, select_coco_subset
from mmpolyp.training.run_directory import RUN_RECORD_FILE, list_history_files
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import read_json


@dataclass
class ExistingLabels:
    """The labelled images of a run and of further label sources.

    Attributes:
        patient_pattern: The value of ``--patient``.
        output_image_directory: Will be replaced, and so must not contain a labelled image.
        train_sets: COCO datasets with absolute file names.
        held_out: The validation and test images.
        unknown_held_out_count: Of those, how many have neither a file nor a stored fingerprint.
    """

    patient_pattern: str | None
    output_image_directory: Path
    train_sets: list[Coco] = field(default_factory=list)
    held_out: HeldOut = field(default_factory=HeldOut)
    unknown_held_out_count: int = 0
    _held_out_keys: set[tuple] = field(default_factory=set)

    @property
    def classes(self) -> list[str]:
        """The class names of ``train_sets``, with repeats."""
        return [category['name'] for coco in self.train_sets for category in coco['categories']]

    @property
    def uses_names(self) -> bool:
        """Whether patients and videos are inferred from file names."""
        return self.patient_pattern != NO_NAME_INFERENCE

    def add_run(self, run_directory: Path) -> None:
        """Add a run's splits and patient pattern, and all else that ``fit --from`` holds out."""
        if not self.patient_pattern:
            self.patient_pattern = read_json(run_directory / RUN_RECORD_FILE).get('patient')
        data_directory = run_directory / 'data'
        self._add_splits(data_directory)
        paths = [
            data_directory / 'labels' / 'test.json',
            *list_history_files(data_directory, 'val'),
            *list_history_files(data_directory, 'test'),
        ]
        for coco in map(load_coco_with_absolute_paths, filter(Path.exists, paths)):
            self._add_held_out(add_patient_ids(coco, self.patient_pattern))

    def add_sources(
        self, labelled: Sequence[Path], held_out: Sequence[Path], import_directory: Path
    ) -> None:
        """Import label sources into ``import_directory``, and add them.

        Args:
            labelled: Sources that keep their own splits.
            held_out: Sources that are held out entirely.
        """
        sources = [(path, None) for path in labelled] + [(path, 'test') for path in held_out]
        # The pattern is for the candidates, and need not match the names in these sources.
        patient_option = None if self.uses_names else NO_NAME_INFERENCE
        for index, (path, only_split) in enumerate(sources):
            directory = import_directory / str(index)
            import_labels(path, directory, val=0, test=0, only=only_split, patient=patient_option)
            self._add_splits(directory)

    def _add_splits(self, directory: Path) -> None:
        """Add the train.json, val.json and test.json in ``directory``."""
        for split in SPLITS:
            coco = add_patient_ids(
                load_coco_with_absolute_paths(directory / f'{split}.json'), self.patient_pattern
            )
            paths = (Path(image['file_name']) for image in coco['images'])
            if any(path.is_relative_to(self.output_image_directory) for path in paths):
                raise MMPolypError(
                    f'{self.output_image_directory} contains labelled images; choose another --out'
                )
            if split == 'train':
                self.train_sets.append(coco)
            else:
                self._add_held_out(coco)

    def _add_held_out(self, coco: Coco) -> None:
        # Most images recur in a run's history, possibly with a patient that they no longer have.
        keys = [
            (image['file_name'], image.get('patient'), image.get('fingerprint'))
            for image in coco['images']
        ]
        new_images = [
            image
            for image, key in zip(coco['images'], keys, strict=True)
            if key not in self._held_out_keys
        ]
        self._held_out_keys.update(keys)
        held_out = HeldOut.from_coco(
            select_coco_subset(coco, new_images), self.uses_names, require_files=False
        )
        self.unknown_held_out_count += len(new_images) - len(held_out.fingerprints)
        self.held_out |= held_out
