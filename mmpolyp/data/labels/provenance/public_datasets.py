"""The directory layouts and official splits of public datasets."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from mmpolyp.data.labels.files.file_tree import FileTree
from mmpolyp.data.labels.formats.text import parse_number
from mmpolyp.data.labels.provenance.grouping import parse_last_number
from mmpolyp.data.labels.records import LabelSet, Sample
from mmpolyp.utils.errors import MMPolypError


@dataclass(frozen=True)
class PublicDataset:
    """The conventions of a public dataset.

    Each pattern is a case-insensitive regex that is searched in an image's path.

    Attributes:
        signature_pattern: Identifies the dataset.
        video_pattern: Its match is the video name.
        patient_pattern: Its match is the patient id.
        negative_pattern: Marks an image without a label file as a negative frame.
        has_published_split: Whether ``get_split`` or the directories give the publisher's split.
    """

    name: str
    signature_pattern: str
    video_pattern: str = ''
    patient_pattern: str = ''
    negative_pattern: str = ''
    has_published_split: bool = False
    get_split: Callable[[Sample], str | None] = lambda sample: None


def _get_real_colon_split(sample: Sample) -> str:
    video_number = parse_last_number(sample.video) or 0
    return 'train' if video_number <= 10 else 'val' if video_number <= 12 else 'test'


def _get_cvc_video_split(sample: Sample) -> str:
    return 'test' if parse_last_number(sample.video) in (2, 5, 10, 18) else 'train'


def _get_polypgen_split(sample: Sample) -> str:
    centre_6_pattern = r'images_c6/|(positive|negativeonly)/seq(1[6-9]|2[0-3])(?!\d)'
    return 'test' if re.search(centre_6_pattern, sample.image, re.I) else 'train'


def _get_sun_seg_split(sample: Sample) -> str:
    return 'test' if re.search('test(easy|hard)dataset', sample.image, re.I) else 'train'


CVC_VIDEO_CLINIC_DB = PublicDataset(
    'CVC-VideoClinicDB',
    'video.?clinic|clinic.?video',
    has_published_split=True,
    get_split=_get_cvc_video_split,
)
REAL_COLON = PublicDataset(
    'REAL-Colon',
    r'\d{3}-\d{3}_frames/',
    video_pattern=r'\d{3}-\d{3}(?=_frames/)',
    has_published_split=True,
    get_split=_get_real_colon_split,
)
# The datasets that their paths identify, in order of precedence.
PUBLIC_DATASETS = (
    PublicDataset(
        'LDPolypVideo',
        r'(trainvalid|test)/images/\d+/\d+\.',
        video_pattern=r'.*images/\d+(?=/)',
        has_published_split=True,
    ),
    PublicDataset(
        'KUMC',
        r'(train|val|test)2019/image/',
        video_pattern=r'.*image/\d+(?=/)',
        has_published_split=True,
    ),
    PublicDataset(
        'SUN',
        r'sundatabase_\w+/case\d+/',
        video_pattern=r'.*case\d+(?=/)',
        negative_pattern='sundatabase_negative',
    ),
    PublicDataset(
        'SUN-SEG',
        r'(train|testeasy|testhard)dataset/.*frame/case\d+',
        video_pattern=r'.*case\d+(?:_\d+)?(?=/)',
        patient_pattern=r'case\d+(?=(?:_\d+)?/)',
        has_published_split=True,
        get_split=_get_sun_seg_split,
    ),
    REAL_COLON,
    PublicDataset(
        'PolypGen',
        r'images_c[1-6]/|(positive|negativeonly)/seq\d',
        video_pattern=r'(?:positive|negativeonly)/seq\d+(?:_neg)?',
        negative_pattern='negativeonly/',
        has_published_split=True,
        get_split=_get_polypgen_split,
    ),
    # A file name contains the date, the examination, and the image's index in the examination.
    PublicDataset(
        'Gastric polyps', r'/\d{6}_\d{17}(_tb)?\.', patient_pattern=r'(?<=\d{6}_)\d{14}(?=\d{3})'
    ),
    # A file name contains the lesion number, the video number and the frame number.
    PublicDataset(
        'PICCOLO',
        r'/\d+_vp\d+_frame\d+\.',
        patient_pattern=r'vp\d+(?=_frame)',
        has_published_split=True,
    ),
    PublicDataset('EDD2020', r'/edd2020_[a-z]+\d+\.'),
)


def identify_dataset(paths: list[str]) -> PublicDataset | None:
    """Return the first dataset whose signature matches more than half of the image ``paths``."""
    for dataset in PUBLIC_DATASETS:
        match_count = sum(bool(re.search(dataset.signature_pattern, path, re.I)) for path in paths)
        if match_count > len(paths) / 2:
            return dataset
    return None


def is_cvc_video_clinic_db(label_set: LabelSet, image_path: str) -> bool:
    """Recognise CVC-VideoClinicDB by its name in ``image_path``, or by its 18 videos with masks.

    Its directories are only numbered, so the samples' videos must be inferred first.
    """
    video_numbers = {parse_last_number(sample.video) for sample in label_set.samples}
    if re.search(CVC_VIDEO_CLINIC_DB.signature_pattern, image_path, re.I):
        return None not in video_numbers
    return label_set.layout == 'masks' and video_numbers == set(range(1, 19))


def read_real_colon_fps(tree: FileTree) -> dict[str, float]:
    """Return the frame rate of each video in REAL-Colon's ``video_info.csv``, if that exists."""
    if not (files := tree.find_by_basename('video_info.csv')):
        return {}
    path = tree.get_path(files[0])
    fps_by_video, fps_column, delimiter = {}, None, ','
    for line_number, line in tree.read_lines(files[0]):
        if fps_column is None:
            delimiter = max(',;\t|', key=line.count)
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
            video = next((cell for cell in cells if re.fullmatch(r'\d{3}-\d{3}', cell)), None)
            if fps_column is None and 'fps' in (header := [cell.lower() for cell in cells]):
                fps_column = header.index('fps')
            elif video and fps_column is not None and cells[fps_column]:
                fps_by_video[video] = parse_number(cells[fps_column])
        except (ValueError, IndexError, csv.Error) as error:
            raise MMPolypError(f'{path}, line {line_number}: fps: {error}') from None
    if fps_column is None:
        raise MMPolypError(f'{path}: missing column "fps"')
    return {video: fps for video, fps in fps_by_video.items() if fps > 0}
