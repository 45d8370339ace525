"""The inputs and the prepared data of a run of ``fit``, from which its stages are derived."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.training.fit.inputs import FitInputs


@dataclass(frozen=True)
class RunContext:
    """A run whose data is prepared.

    Attributes:
        image_counts: The number of images in each COCO file of ``data/``, by the file's stem.
        calibration_frame_count: The video frames on which a threshold is calibrated.
    """

    run_directory: Path
    inputs: FitInputs
    image_counts: dict[str, int]
    calibration_frame_count: int = 0

    @property
    def data_directory(self) -> Path:
        """The directory of train, val, test, clean and unlabelled .json."""
        return self.run_directory / 'data'

    @cached_property
    def train_set(self) -> Coco:
        """The training split, with absolute file names."""
        return load_coco_with_absolute_paths(self.data_directory / 'train.json')

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the detectors' labels."""
        categories = sorted(self.train_set['categories'], key=lambda category: category['id'])
        return [category['name'] for category in categories]

    def get_stage_directory(self, stage_name: str) -> Path:
        """Return the work directory of a stage."""
        return self.run_directory / 'stages' / stage_name
