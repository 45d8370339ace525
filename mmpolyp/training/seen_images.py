"""What a run and a model directory record of their images, so that neither needs the files.

Importing this module does not load torch.
"""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from mmpolyp.data.duplicates.fingerprints import format_fingerprint, parse_fingerprint
from mmpolyp.data.splits.assignment import SPLITS
from mmpolyp.data.splits.groups import ImageFingerprints, get_recording_paths
from mmpolyp.data.splits.held_out import HeldOut
from mmpolyp.data.splits.pseudonyms import get_recording_code
from mmpolyp.inference.model_directory import IMAGE_CHECKSUMS_FILE
from mmpolyp.structures.coco import Coco
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    save_coco_with_relative_paths,
)
from mmpolyp.training.content_hash import hash_file_content
from mmpolyp.utils.errors import MMPolypError, check_version
from mmpolyp.utils.files import read_json, write_atomically, write_json
from mmpolyp.utils.hashing import hash_file
from mmpolyp.utils.threads import map_in_threads

FORMAT_VERSION = 1  # of seen.json
CHECKSUM_LENGTH = 12  # hexadecimal digits
RECORDINGS_DIRECTORY = 'recordings'  # in ``data/``: the fingerprints of recordings from elsewhere

SplitValues = dict[str, set[str]]


def save_with_fingerprints(path: Path, coco: Coco, data_directory: Path) -> None:
    """Save a dataset with absolute file names, so that a run recognises its images without them.

    Each image gets a ``fingerprint``, and those of each recording are copied to ``data_directory``.
    The many frames of a pool's recording need none of their own.
    """
    recording_paths, videos = get_recording_paths(coco), []
    for video in coco['videos']:
        source = recording_paths.get(video['id'])
        if source and not Path(source).is_relative_to(data_directory.resolve()):
            copy = (
                data_directory.resolve() / RECORDINGS_DIRECTORY / f'{hash_file(source)[:24]}.prints'
            )
            with write_atomically(copy) as temporary_path:
                shutil.copyfile(source, temporary_path)
            video = video | {'fingerprints': str(copy)}
        videos.append(video)
    pool_video_ids = recording_paths.keys() & {v['id'] for v in videos if 'finished' in v}
    images = list(coco['images'])
    fingerprints = ImageFingerprints(coco['images'], use_stored=True)
    fingerprints.read(
        index for index, image in enumerate(images) if image.get('video_id') not in pool_video_ids
    )
    for index, fingerprint in fingerprints.by_index.items():
        images[index] = images[index] | {'fingerprint': format_fingerprint(fingerprint)}
    save_coco_with_relative_paths(path, {**coco, 'images': images, 'videos': videos})


def compute_checksums(coco: Coco) -> list[str]:
    """Return the checksum of each image file, or '' for a missing one."""
    paths = [image['file_name'] for image in coco['images']]
    file_hashes = map_in_threads(hash_file_content, paths, 'Checking files')
    return [(file_hash or '')[:CHECKSUM_LENGTH] for file_hash in file_hashes]


def _create_split_values() -> SplitValues:
    return {split: set() for split in SPLITS}


@dataclass
class SeenImages:
    """The content of ``seen.json``: each split's labelled and negative images, in all runs.

    It has nothing that is derived from a name, since a model directory may be shared.
    """

    checksums: SplitValues = field(default_factory=_create_split_values)
    fingerprints: SplitValues = field(default_factory=_create_split_values)
    recording_codes: SplitValues = field(default_factory=_create_split_values)

    @classmethod
    def load(cls, model_directory: Path) -> 'SeenImages':
        """Read the record of a model. It is empty if the model has none."""
        seen, path = cls(), model_directory / IMAGE_CHECKSUMS_FILE
        if not path.exists():
            return seen
        record = read_json(path)
        check_version(record.get('version') if type(record) is dict else None, FORMAT_VERSION, path)
        try:
            for name, values in vars(seen).items():
                for split in SPLITS:  # the checksums are at the top level, as in release 0.2.0
                    stored = record if name == 'checksums' else record.get(name, {})
                    values[split].update(stored.get(split, ()))
            for split in SPLITS:
                seen.index_split(split)
        except (AttributeError, TypeError, ValueError):
            raise MMPolypError(f'{path}: damaged; copy the model directory again') from None
        return seen

    def add_run(self, data_directory: Path) -> None:
        """Add the splits in the ``data_directory`` of a run."""
        for split in SPLITS:
            coco = load_coco_with_absolute_paths(data_directory / f'{split}.json')
            self.checksums[split].update(filter(None, compute_checksums(coco)))
            self._add_content(split, coco)
        if (negatives_path := data_directory / 'clean.json').exists():
            self._add_content('train', load_coco_with_absolute_paths(negatives_path))

    def _add_content(self, split: str, coco: Coco) -> None:
        self.fingerprints[split].update(
            filter(None, (i.get('fingerprint') for i in coco['images']))
        )
        self.recording_codes[split].update(filter(None, map(get_recording_code, coco['videos'])))

    def save(self, model_directory: Path) -> None:
        """Write the record, with which ``--from`` and ``suggest`` use a model without its run."""
        record = {
            name: {split: sorted(values[split]) for split in SPLITS}
            for name, values in vars(self).items()
        }
        content = {'version': FORMAT_VERSION, **record.pop('checksums'), **record}
        write_json(model_directory / IMAGE_CHECKSUMS_FILE, content)

    def index_split(self, split: str) -> HeldOut:
        """Return the images and recordings of ``split``, for matching other images against."""
        return HeldOut(
            list(map(parse_fingerprint, sorted(self.fingerprints[split]))),
            file_codes=frozenset(self.recording_codes[split]),
        )
