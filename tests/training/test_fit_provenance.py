"""No data leakage through review, ``suggest``, ``fit --from``, or moved and renamed files."""

import itertools
import json
import random
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

import mmpolyp
from helpers.provenance import (
    SPLITS,
    load_images,
    make_scene,
    prepare_run,
    write_decisions,
    write_recording,
    write_stills,
)
from mmpolyp.data.labels.provenance import assignment
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.training.fit.directory_setup import prepare_run_directory
from mmpolyp.training.fit.inputs import FitInputs
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import write_json


def list_stems(directory, split):
    return {Path(image['file_name']).stem for image in load_images(directory)[split]}


@pytest.fixture
def labels(tmp_path):
    return write_stills(tmp_path / 'labels', {f's{seed}x': seed for seed in range(12)})


@pytest.mark.parametrize('name, first_scene', [('clip.mp4', 30), ('P04/2026-03-16/a.mp4', 31)])
@pytest.mark.parametrize('option', ['labelled', 'unlabelled'])
def test_recording_of_test_image_or_patient_is_excluded(
    tmp_path, labels, name, first_scene, option
):
    test = write_stills(tmp_path / 'test', {'P04_1': 30})
    recordings = [
        write_recording(tmp_path / 'archive' / name, first_scene, 40),
        write_recording(tmp_path / 'archive/other.mp4', 41, 42),
    ]
    if option == 'labelled':
        decisions = write_decisions(tmp_path / 'downloads/decisions.json', recordings)
        prepare_run(tmp_path / 'run', [labels, decisions], test=test)
    else:
        prepare_run(tmp_path / 'run', labels, test=test, unlabelled=recordings)
    splits = load_images(tmp_path / 'run/data', ('train', 'val', 'unlabelled')).values()
    sources = {Path(i['source']).name for images in splits for i in images if 'source' in i}
    assert sources == {'other.mp4'}


@pytest.mark.parametrize('moved', ['run', 'run/model'])
def test_moved_run_recognises_images_without_their_files(tmp_path, labels, moved):
    seeds = [
        int(stem[1:-1])
        for stem in list_stems(prepare_run(tmp_path / 'run', labels) / 'data', 'train')
    ]
    shutil.rmtree(labels)
    previous = Path(shutil.move(tmp_path / moved, tmp_path / 'archive/2026/previous'))
    test = write_stills(tmp_path / 'export', {f'e{seed}x': seed for seed in (*seeds, 50)}, '.jpg')
    new = write_stills(tmp_path / 'new', {'a': 51, 'b': 52})
    prepare_run(tmp_path / 'run2', new, previous, test=test)
    assert list_stems(tmp_path / 'run2/data', 'test') == {'e50x'} and len(seeds) > 5


def test_run_recognises_deleted_pool_recording(tmp_path, labels):
    mmpolyp.make_pool(write_recording(tmp_path / 'a.mp4', 30, 31), tmp_path / 'pool')
    run = prepare_run(tmp_path / 'run', labels, unlabelled=tmp_path / 'pool')
    shutil.rmtree(tmp_path / 'pool')
    test = write_stills(tmp_path / 'test', {'seen': 31, 'unseen': 32})
    prepare_run(tmp_path / 'run2', labels, run.rename(tmp_path / 'moved'), test=test)
    assert list_stems(tmp_path / 'run2/data', 'test') == {'unseen'}


def list_negative_frames(run, name):
    images = load_images(run / 'data', [name])[name]
    return {(Path(i['source']).name, i['frame_id']) for i in images if 'time' in i}


@pytest.mark.parametrize('previous', ['run', 'run/model'])
@pytest.mark.parametrize('old_count', [1, 2])
def test_negatives_keep_their_splits_when_recordings_are_added(
    tmp_path, labels, old_count, previous
):
    recordings = [tmp_path / f'{name}.mp4' for name in ('elm', 'fir', 'ash', 'oak', 'yew')]
    for index, path in enumerate(recordings):
        with open_video_writer(path, 1 / 5) as write_frame:  # long enough for a split by time
            for seed in range(8):
                write_frame(make_scene(100 + 10 * index + seed))
    run = prepare_run(tmp_path / 'run', labels, clean=recordings[:old_count])
    run2 = prepare_run(tmp_path / 'run2', labels, tmp_path / previous, clean=recordings)
    for name in ('clean', 'val'):
        assert set() < list_negative_frames(run, name) <= list_negative_frames(run2, name)


def test_continued_run_reuses_negatives_unless_others_are_given(tmp_path, labels):
    old, new = (
        [write_recording(tmp_path / f'{name}.mp4', scene, scene + 1) for name, scene in scenes]
        for scenes in ([('elm', 100), ('fir', 110)], [('ash', 120), ('oak', 130)])
    )
    run = prepare_run(tmp_path / 'run', labels, clean=old)
    reusing_run = prepare_run(tmp_path / 'run2', labels, run)
    replacing_run = prepare_run(tmp_path / 'run3', labels, run, clean=new)
    for name in ('clean', 'val'):
        assert set() < list_negative_frames(run, name) == list_negative_frames(reusing_run, name)
        assert not list_negative_frames(run, name) & list_negative_frames(replacing_run, name)


def test_run_is_recognised_if_names_are_now_grouped_differently(tmp_path, monkeypatch):
    labels = write_stills(tmp_path / 'labels', {f'P{n // 2}_{n}': n for n in range(8)})
    run, messages = tmp_path / 'run', []
    with monkeypatch.context() as patch:
        patch.setattr(assignment, 'infer_groups', lambda label_set: None)
        old_key = FitInputs(labelled=labels).compute_run_key()
        prepare_run(run, labels)
    source_paths = {'labelled': '../../labels'}
    write_json(run / 'fit.json', dict(version=2, key=old_key, minutes=[None], places=source_paths))
    assert FitInputs(labelled=labels).compute_run_key() != old_key
    prepare_run_directory(run, FitInputs(labelled=labels), None, messages.append)
    assert not messages and (run / 'model').exists()
    write_json(run / 'fit.json', dict(version=2, key=old_key, minutes=[None], places=source_paths))
    write_stills(labels, {'P0_0': 9})
    prepare_run_directory(run, FitInputs(labelled=labels), None, messages.append)
    assert 'The inputs have changed' in messages[0]


def test_suggest_on_copied_run_skips_its_images(tmp_path, labels):
    run = shutil.copytree(prepare_run(tmp_path / 'run', labels), tmp_path / 'elsewhere/run')
    stills = write_stills(tmp_path / 'stills', {f'e{n}x': n for n in (*range(12), 30, 31)}, '.jpg')
    suggestions = mmpolyp.suggest(run / 'model', stills, tmp_path / 'next')
    assert {frame.source_file.stem for frame in suggestions.frames} == {'e30x', 'e31x'}


def test_import_and_detect_accept_run_directory(tmp_path, labels):
    run = prepare_run(tmp_path / 'run', labels, unlabelled=write_recording(tmp_path / 'a.mp4', 30))
    mmpolyp.import_labels(run, tmp_path / 'imported')
    for split in SPLITS:
        assert list_stems(tmp_path / 'imported', split) == list_stems(run / 'data', split) != set()
    detector = mmpolyp.Detector(run)
    assert mmpolyp.detect(detector, labels / 's0x.png', tmp_path / 'detected').images == 1


def test_fit_refuses_to_run_without_test_split(tmp_path):
    labels = write_stills(tmp_path / 'labels', {'P1_a': 0, 'P2_a': 1})
    with pytest.raises(MMPolypError, match='left for the test split. Pass --test'):
        prepare_run(tmp_path / 'run', labels)


class RandomProject:
    """A user's files and commands. It tracks each image's true patient outside of the product."""

    PATIENT_COUNT = 8

    def __init__(self, root, seed):
        self.root, self.random, self.ids = root, random.Random(seed), itertools.count(100)
        self.patients = {}  # by the stem of a still or recording, or by a suggested frame's name
        self.scenes = {patient: [patient] for patient in range(self.PATIENT_COUNT)}
        self.sources = [self.write_stills({f'P{p:02}_a': (p, p) for p in self.scenes})]
        self.recordings = {}
        for patient in self.scenes:  # each begins with its patient's first still
            path = root / f'archive/P{patient:02}/2026-03-16/v{next(self.ids)}v.mp4'
            self.recordings[patient] = write_recording(
                path, patient, next(self.ids), next(self.ids)
            )
            self.patients[path.stem] = patient
        self.run, self.splits_by_patient = None, defaultdict(set)

    def make_path(self):
        return self.root / f'batch{next(self.ids)}'

    def write_stills(self, stills, suffix='.png'):
        self.patients |= {stem: patient for stem, (patient, _) in stills.items()}
        return write_stills(self.make_path(), {s: seed for s, (_, seed) in stills.items()}, suffix)

    def sample_patients(self):
        return self.random.sample(range(self.PATIENT_COUNT), 3)

    def add_labels(self):
        """Label new stills of known and new patients, in another spelling."""
        stills = {}
        for patient in (*self.sample_patients(), next(self.ids)):
            self.scenes.setdefault(patient, []).append(seed := next(self.ids))
            stills[f'patient_{patient}_b{seed}'] = patient, seed
        self.sources.append(self.write_stills(stills))

    def add_copies(self):
        """Label re-encoded copies under names that identify no patient."""
        stills = {f'c{next(self.ids)}c': (p, self.scenes[p][0]) for p in self.sample_patients()}
        self.sources.append(self.write_stills(stills, '.jpg'))

    def review(self):
        recordings = [self.recordings[patient] for patient in self.sample_patients()]
        decisions = write_decisions(self.make_path() / 'decisions.json', recordings)
        self.sources.append(mmpolyp.import_labels(decisions, self.make_path()).train)

    def suggest(self):
        directory = self.make_path()
        frames = mmpolyp.suggest(
            self.run, list(self.recordings.values()), directory, count=2
        ).frames
        self.patients |= {Path(f.name).stem: self.patients[Path(f.source).stem] for f in frames}
        tasks = json.loads((directory / 'for_label_studio.json').read_text())
        box = dict(x=20, y=20, width=40, height=40, rectanglelabels=['polyp'])
        export = [task | {'annotations': [{'result': [{'value': box}]}]} for task in tasks]
        self.sources.append(self.make_path() / 'export.json')
        self.sources[-1].parent.mkdir()
        self.sources[-1].write_text(json.dumps(export))

    def move(self):
        self.run = Path(shutil.move(self.run, self.make_path() / 'archive/run'))

    def rename(self):
        for patient in self.sample_patients():
            path = self.root / f'archive/v{next(self.ids)}v.mp4'
            self.recordings[patient] = self.recordings[patient].rename(path)
            self.patients[path.stem] = patient

    def import_labels(self):
        """Check a new import, in which a patient may have another split than in the runs."""
        sources = self.random.sample(self.sources, len(self.sources))
        result = mmpolyp.import_labels(sources, self.make_path(), seed=self.random.randrange(9))
        self.check_splits(load_images(result.train.parent), defaultdict(set))

    def fit(self):
        """Continue the run, with all earlier labels or, for all but the first, possibly without."""
        sources = [self.sources[0], *(s for s in self.sources[1:] if self.random.random() < 0.8)]
        self.random.shuffle(sources)
        unlabelled = [self.recordings[patient] for patient in self.sample_patients()]
        self.run = prepare_run(self.make_path(), sources, self.run, unlabelled=unlabelled)
        splits = load_images(self.run / 'data', (*SPLITS, 'unlabelled'))
        splits['train'] += splits.pop('unlabelled')
        self.check_splits(splits, self.splits_by_patient)

    def check_splits(self, images_by_split, splits_by_patient):
        for split, images in images_by_split.items():
            assert images
            for image in images:
                stem = Path(image.get('source', image['file_name'])).stem
                splits_by_patient[self.patients[stem]].add(split)
                assert split == 'train' or not stem.startswith('v')  # only a model labels those
        assert {p: splits for p, splits in splits_by_patient.items() if len(splits) > 1} == {}


@pytest.mark.parametrize('seed', range(3))
def test_no_sequence_of_commands_leaks(tmp_path, seed):
    project = RandomProject(tmp_path, seed)
    steps = ['add_labels', 'add_copies', 'review', 'suggest', 'move', 'rename', 'import_labels']
    steps += ['fit', *project.random.choices(steps, k=3)]
    project.random.shuffle(steps)
    for step in ('fit', *steps, 'fit'):
        getattr(project, step)()
