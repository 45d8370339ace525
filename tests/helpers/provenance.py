"""Label sources, review decisions and untrained runs of ``fit``, for tests of data leakage."""

from functools import cache

from helpers.label_sets import make_voc_xml, write_files
from helpers.marker_model import write_marker_model
from helpers.recordings import write_test_video
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths

SIZE = (160, 128)
LABEL = make_voc_xml((30, 30, 80, 80), size=SIZE)
SPLITS = ('train', 'val', 'test')


@cache
def make_scene(seed):
    """Return a synthetic endoscopic image, which curation keeps."""
    return next(iter(SyntheticClip(1, SIZE, seed, class_count=0)))[0].copy()


def write_stills(directory, seeds_by_stem, suffix='.png'):
    """Write each scene with a VOC label, and return ``directory``."""
    files = {f'{stem}{suffix}': make_scene(seed) for stem, seed in seeds_by_stem.items()}
    return write_files(directory, files | {f'{stem}.xml': LABEL for stem in seeds_by_stem})


def write_recording(path, *seeds):
    """Write a video with three frames of each scene."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_test_video(path, [make_scene(seed) for seed in seeds for _ in range(3)])


def write_decisions(path, recordings, frame_id=4):
    """Write a ``decisions.json`` like the review page's, with an accepted box in each recording."""
    videos, images, annotations = [], [], []
    for index, recording in enumerate(recordings, 1):
        videos.append({'id': index, 'name': '/'.join(recording.parts[-2:]), 'fps': 25})
        image = dict(id=index, file_name=str(recording), video_id=index, frame_id=frame_id)
        images.append(image | {'width': SIZE[0], 'height': SIZE[1]})
        box = dict(image_id=index, category_id=1, bbox=[30, 30, 50, 50])
        annotations.append(box | {'model_labelled': True, 'confirmed': True})
    decisions = dict(mmpolyp_version=1, decisions={}, categories=[{'id': 1, 'name': 'polyp'}])
    decisions.update(videos=videos, images=images, annotations=annotations)
    return write_files(path.parent, {path.name: decisions}) / path.name


def prepare_run(run_directory, labelled, from_run=None, **sources):
    """Do all that ``fit`` does with data, and store a stub model instead of training one."""
    from mmpolyp.training.fit.data_preparation import prepare_data
    from mmpolyp.training.fit.inputs import FitInputs
    from mmpolyp.training.fit.previous_run import PreviousRun, save_image_checksums

    previous_run = PreviousRun.from_path(from_run) if from_run else None
    inputs = FitInputs(labelled=labelled, previous_run=previous_run, **sources)
    prepare_data(inputs, run_directory / 'data', None)
    write_files(run_directory, {'fit.json': {}, 'metrics.json': {'used_unlabelled': True}})
    write_marker_model(run_directory / 'model')
    save_image_checksums(run_directory / 'model', run_directory / 'data', previous_run)
    return run_directory


def load_images(directory, names=SPLITS):
    """Return the image entries of each COCO file in ``directory``, by the file's stem."""
    return {
        name: load_coco_with_absolute_paths(directory / f'{name}.json')['images'] for name in names
    }
