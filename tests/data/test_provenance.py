"""The patient, recording and labeller of an image, from its file to the splits."""

import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

import mmpolyp
from helpers.label_sets import (
    BOX,
    get_column,
    get_diagnostic_subjects,
    make_voc_xml,
    run_import,
    write_files,
)
from helpers.marker_model import draw_marker, write_marker_model
from helpers.provenance import (
    load_images,
    make_scene,
    write_decisions,
    write_recording,
    write_stills,
)
from helpers.recordings import make_image_tags, write_dicom
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.data.labels.provenance import completion
from mmpolyp.data.labels.provenance.grouping import infer_groups
from mmpolyp.data.labels.records import LabelSet, Sample
from mmpolyp.data.sources.frame_list import list_frames
from mmpolyp.data.splits import splitter
from mmpolyp.data.splits.explicit_ids import ImageName
from mmpolyp.data.splits.held_out import HeldOut, drop_held_out
from mmpolyp.data.splits.patient_ids import infer_patient_ids
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.utils.errors import MMPolypError

SURNAMES = ['Ashgrove', 'Brindlow', 'Corvane', 'Dunmarsh', 'Elsworthy', 'Farrowby', 'Glenhollow']


def make_files(stems):
    return {
        f'{s}{suffix}': content
        for s in stems
        for suffix, content in (('.jpg', None), ('.xml', make_voc_xml(BOX)))
    }


def collect_splits(directory, get_key):
    """Return the set of splits for each key of an image's path."""
    splits = defaultdict(set)
    for split, images in load_images(directory).items():
        for image in images:
            splits[get_key(Path(image['file_name']))].add(split)
    return dict(splits)


def assert_disjoint_splits(splits_by_key, key_count):
    assert [len(splits) for splits in splits_by_key.values()] == [1] * key_count
    assert set().union(*splits_by_key.values()) == {'train', 'val', 'test'}


def get_surname(path):
    return next(name for name in SURNAMES if name in str(path))


def write_dicom_still(path, seed, patient_id):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = make_scene(seed)
    write_dicom(path, image[..., ::-1].tobytes(), **make_image_tags(image, PatientID=patient_id))


def import_dicom_stills(directory, patient_ids):
    for index, patient_id in enumerate(patient_ids):
        write_dicom_still(directory / f'set/1.2.{index}.dcm', index, patient_id)
    indices = range(len(patient_ids))
    labels = {
        'images': [{'id': index, 'file_name': f'1.2.{index}.dcm'} for index in indices],
        'annotations': [dict(image_id=i, category_id=1, bbox=[30, 30, 50, 50]) for i in indices],
        'categories': [{'id': 1, 'name': 'polyp'}],
    }
    return run_import(directory, {'labels.json': labels})[0]


def test_dicom_patient_id_groups_labels_and_pools_without_being_stored(tmp_path):
    result = import_dicom_stills(tmp_path, [f'ZX{index % 5:04}' for index in range(20)])
    splits = collect_splits(tmp_path / 'out', lambda path: int(path.stem[4:]) % 5)
    assert_disjoint_splits(splits, 5)
    for index in range(5):
        write_dicom_still(tmp_path / f'archive/{index}', 50 + index, f'ZX{index:04}')
    mmpolyp.make_pool(tmp_path / 'archive', tmp_path / 'pool')
    held_out = HeldOut.from_coco(load_coco_with_absolute_paths(result.test))
    remaining, _ = drop_held_out(list_frames(tmp_path / 'pool'), held_out)
    expected = {f'archive/{index}' for index in splits if splits[index] != {'test'}}
    assert {image['source'] for image in remaining['images']} == expected
    assert not any('ZX00' in path.read_text() for path in tmp_path.rglob('*.json'))


def test_placeholder_patient_id_groups_nothing(tmp_path):
    assert all(import_dicom_stills(tmp_path, ['ANONYMOUS'] * 6).images.values())


@pytest.mark.parametrize('patient_count', [3, 7])
@pytest.mark.parametrize(
    'template',
    [
        '{name}/{n}',
        '{name}_{n}',
        '{name}/2026-03-1{n}/1',
        '{name}/clip{id}_1',
        '{name}/polyp{n}_1',
        '{name}/DSC_4471{id:03}',
    ],
)
def test_few_named_patients_stay_in_one_split(tmp_path, template, patient_count):
    names = enumerate(SURNAMES[:patient_count])
    run_import(
        tmp_path,
        make_files(
            template.format(name=name, n=n, id=4 * i + n) for i, name in names for n in range(4)
        ),
    )
    assert_disjoint_splits(collect_splits(tmp_path / 'out', get_surname), patient_count)


def test_few_named_patients_stay_in_one_split_in_labelme(tmp_path):
    shape = {'label': 'polyp', 'shape_type': 'rectangle', 'points': [BOX[:2], BOX[2:]]}
    files = {}
    for stem in (f'{name}/{letter}' for name in SURNAMES for letter in 'abcd'):
        files |= {f'{stem}.jpg': None, f'{stem}.json': {'imagePath': '', 'shapes': [shape]}}
    run_import(tmp_path, files)
    assert_disjoint_splits(collect_splits(tmp_path / 'out', get_surname), len(SURNAMES))


@pytest.mark.parametrize(
    'get_stem',
    [
        lambda index, n: f'P{index:02}' + f'_{n}' * bool(n),
        lambda index, n: f'{100 * n + index}_P{index:02}',
        lambda index, n: f'img{4 * index + n}_pat{index}',
        lambda index, n: f'202{n}-03-1{index}/{SURNAMES[index]}/1',
        lambda index, n: f'202{n}031{index}_{SURNAMES[index]}_1',
        lambda index, n: f'{["White", *SURNAMES][index]}/{n}',
        lambda index, n: f'{SURNAMES[index]}/p0{n}',
    ],
)
def test_patient_is_found_in_any_part_of_a_name(tmp_path, get_stem):
    patients = {get_stem(index, n): index for index in range(6) for n in range(4)}
    _, images = run_import(tmp_path, make_files(patients))
    pairs = {(patients[name[:-4]], image['patient']) for name, image in images.items()}
    assert len(images) == 24 and len(pairs) == len({patient for _, patient in pairs}) == 6


@pytest.mark.parametrize(
    'template',
    ['{other}/{name}/{n}', '{other}/{name}_{n}', '{other}_{name}_{n}', '{n:04}_{name}'],
)
def test_names_that_recur_under_others_require_patient_option(tmp_path, template):
    files = make_files(
        template.format(other=('barrett', 'crohn')[n % 2], name=name, n=n)
        for name in SURNAMES[:4]
        for n in range(4)
    )
    with pytest.raises(MMPolypError, match="(?i)such as 'ashgrove' recur.*pass --patient"):
        run_import(tmp_path, files)
    assert import_labels(tmp_path / 'set', tmp_path / 'all', only='test').images['test'] == 16
    run_import(tmp_path, {}, patient='|'.join(SURNAMES), overwrite=True)
    assert_disjoint_splits(collect_splits(tmp_path / 'out', get_surname), 4)


@pytest.mark.parametrize(
    'template, patient_count',
    [
        ('{name}_{n}', 2),
        ('{id}/{n}', 2),
        ('{id}_{n}', 2),
        ('annotator{part}/{name}/{n}', 5),
        ('2026031{part}_{name}_{n}', 5),
        ('{name}/{part}_{n}', 5),
        ('{name}/{id}{part}/{n}', 5),
        ('{name}/antrum{part}/{n}', 3),
        ('{id}{n:03}_{name}', 5),
        ('{name}_2026031{part}/{n}', 5),
        ('2026-03-1{part} {name}/{n}', 5),
        ('{name}_visit{part}/{n}', 5),
        ('{name}_exam{part}/{n}', 5),
        ('2026031{id}_colonoscopy/{n}', 5),
        ('{mode}_{id:03}_{n}', 5),
        ('{name}_{mode}/{n}', 5),
        ('{id:03}_2026031{part}/{n}', 5),
        ('{name}/case{part}/{n}', 5),
        ('{name}/case{id}{part}/{n}', 5),
        ('{name}_case{part}_{n}', 5),
        ('{name}/1015{id}{part}/{n}', 5),
        ('{id:03}_{part}/{n}', 5),
        ('{name} ({part})/{n}', 5),
        ('{disease}_{id:03}_{n}', 5),
        ('{parent}{name}/{n}', 5),
        ('{parent}{id:03}/{n}', 5),
        ('batch{n}/{name}', 5),
        ('88100{id}{part}/447190{id}_{n}', 5),
        ('88100{id}{part}/P0{id}_{n}', 5),
        ('{name}/scope_19{id}_{n}', 5),
        ('202{part}031{id}/case{id}/{n}', 5),
        ('202{part}031{id}_447190{id}_{n}', 5),
        ('{id}{n}_case{id}_left', 5),
        ('{id:03}/view{letter}', 5),
        ('2026031{id}/view{letter}', 5),
        ('{name}/doctor{group}_{n}', 6),
    ],
)
def test_coarser_reading_of_names_is_taken(tmp_path, template, patient_count):
    patients = {
        template.format(
            name=name,
            id=index + 1,
            part=n % 3,
            n=n,
            mode=('WLI', 'NBI')[n % 2],
            disease=('barrett', 'crohn')[n % 2],
            letter='abcdef'[n],
            group='abc'[index % 3],
            parent=('', 'repeat/')[n % 2],
        ): name
        for index, name in enumerate(SURNAMES[:patient_count])
        for n in range(6)
    }
    _, images = run_import(tmp_path, make_files(patients))
    pairs = {(patients[name[:-4]], image['patient']) for name, image in images.items()}
    assert len(pairs) == len({patient for _, patient in pairs}) == patient_count


@pytest.mark.parametrize('template, count', [('colo{}', 30), ('ID_{}', 250), ('scan ({})', 250)])
def test_short_numbers_of_long_series_are_not_counters(template, count):
    names = [ImageName.from_stem(template.format(n + 1), '1') for n in range(count)]
    assert infer_patient_ids(names).ids == [name.directory for name in names]


def test_id_under_inferred_patient_joins_other_source(tmp_path):
    numbers = range(4471900, 4471912)
    stems = [f'a/{SURNAMES[n % 4]}/{n}/1' for n in numbers] + [f'b/{n}_2' for n in numbers]
    write_files(tmp_path, make_files(stems))
    import_labels([tmp_path / 'a', tmp_path / 'b'], tmp_path / 'out')
    splits = collect_splits(tmp_path / 'out', lambda path: re.findall(r'44719\d\d', str(path))[-1])
    assert_disjoint_splits(splits, len(numbers))


def test_videos_with_restarting_case_numbers_are_grouped_by_directory():
    paths = [f'{name}/case{number}.mp4' for name in SURNAMES for number in (1, 2, 3)]
    label_set = LabelSet('', samples=[Sample(path, [], video=path) for path in paths])
    infer_groups(label_set)
    patients = [sample.proposed_patient or sample.patient for sample in label_set.samples]
    assert patients == [get_surname(path).casefold() for path in paths]


@pytest.mark.parametrize('template', ['44719{:02}', 'P{:02}'])
def test_many_site_directories_are_not_patients(tmp_path, template):
    sites = [
        'antrum',
        'fundus',
        'corpus',
        'cardia',
        'pylorus',
        'duodenum',
        'ileum',
        'appendix',
        'bulb',
    ]
    run_import(
        tmp_path, make_files(f'{s}/{template.format(n)}' for s in sites for n in range(1, 7))
    )
    assert_disjoint_splits(collect_splits(tmp_path / 'out', lambda path: path.stem), 6)


def test_single_digit_p_numbers_under_fewer_directories_require_patient_option(tmp_path):
    files = make_files(f'{name}/p{number}_001' for name in SURNAMES[:3] for number in range(1, 5))
    with pytest.raises(MMPolypError, match="such as 'p1' recur.*pass --patient"):
        run_import(tmp_path, files)


def test_directories_that_share_a_name_are_joined(tmp_path):
    diseases = ['barrett', 'crohn', 'coeliac', 'varices', 'barrett', 'crohn', 'coeliac']
    stems = [f'{disease}/{name}/1' for disease, name in zip(diseases, SURNAMES, strict=True)]
    _, images = run_import(tmp_path, make_files([*stems, f'crohn/{SURNAMES[0]}/2']))
    patients = {(name.partition('/')[0], image['patient']) for name, image in images.items()}
    assert len(patients) == 4 and dict(patients)['barrett'] == dict(patients)['crohn']
    assert_disjoint_splits(collect_splits(tmp_path / 'out', get_surname), len(SURNAMES))


def test_descriptive_directories_are_not_patients(tmp_path):
    names = ['flat', 'hospital_a', 'round2', '2025']
    _, images = run_import(tmp_path, make_files(f'{name}/{n}' for name in names for n in 'abcd'))
    assert len(images) == 16 and not any('patient' in image for image in images.values())


@pytest.mark.parametrize('directories', [[''], ['barrett/', 'crohn/']])
def test_stored_split_overrides_proposed_patients(tmp_path, directories):
    files = make_files(f'{d}{name}/{n}' for d in directories for name in SURNAMES for n in range(8))
    _, before = run_import(tmp_path, files, patient='none')  # splits by image, as 0.2.0 did
    result, after = run_import(tmp_path, {}, overwrite=True)
    assert get_column(after, 'split') == get_column(before, 'split')
    assert get_diagnostic_subjects(result, 'Kept the previous split')
    import_labels(tmp_path / 'out', tmp_path / 'again')
    assert collect_splits(tmp_path / 'again', str) == collect_splits(tmp_path / 'out', str)


@pytest.mark.parametrize('names', [[f'P{n:02}' for n in range(1, 11)], SURNAMES])
def test_splits_do_not_depend_on_order_of_sources(tmp_path, names):
    sources = [write_files(tmp_path / 'exports' / name, make_files('12')) for name in names]
    results = []
    for index, source in enumerate([sources, sources[::-1], tmp_path / 'exports']):
        import_labels(source, tmp_path / str(index))
        results.append(collect_splits(tmp_path / str(index), lambda path: path.parent.name))
    assert_disjoint_splits(results[0], len(names))
    assert results[0] == results[1]
    assert names is SURNAMES or results[0] == results[2]


def test_added_source_moves_no_patient(tmp_path):
    sources = [write_files(tmp_path / f'P{n:02}', make_files('12')) for n in range(1, 11)]
    import_labels(sources[1:], tmp_path / 'before')
    import_labels(sources, tmp_path / 'after')
    before, after = (collect_splits(tmp_path / name, str) for name in ('before', 'after'))
    assert len(before) == 18 and all(after[path] == splits for path, splits in before.items())


def test_work_is_linear_in_number_of_sources(tmp_path, monkeypatch):
    calls, collect_groups, encode_patient = [], splitter.collect_groups, completion.encode_patient

    def count_images(coco, labels, indices):
        calls.extend(indices := list(indices))
        return collect_groups(coco, labels, indices)

    monkeypatch.setattr(splitter, 'collect_groups', count_images)
    monkeypatch.setattr(
        completion, 'encode_patient', lambda p: calls.append(p) or encode_patient(p)
    )
    import_labels(
        [write_files(tmp_path / f'P{n:02}', make_files('1')) for n in range(40)], tmp_path / 'out'
    )
    assert len(calls) == 2 * 40


def test_random_split_names_resplit(tmp_path):
    stems = [
        f'{"test" if n == 0 and p < 5 else "train"}/P{p}_{n}' for p in range(10) for n in range(4)
    ]
    result, _ = run_import(tmp_path, make_files(stems))
    assert len(get_diagnostic_subjects(result, '--resplit')) == 15
    assert len(run_import(tmp_path, {}, resplit=True, overwrite=True)[1]) == 40


def test_reviewed_boxes_are_only_trained_on(tmp_path):
    labels = write_stills(tmp_path / 'labels', {f's{seed}x': seed for seed in range(6)})
    recordings = [
        write_recording(tmp_path / f'videos/clip{n}.mp4', 10 + n, 20 + n) for n in range(6)
    ]
    decisions = write_decisions(tmp_path / 'downloads/decisions.json', recordings)
    import_labels([labels, decisions], tmp_path / 'first')
    import_labels(tmp_path / 'first', tmp_path / 'second', resplit=True, val=0.4, test=0.4)
    for name in ('first', 'second'):
        splits = load_images(tmp_path / name).values()
        counts = [sum(i.get('labelled_by') == 'review' for i in images) for images in splits]
        assert counts == [6, 0, 0] and all(splits)
    with pytest.raises(MMPolypError, match='a model made all these labels'):
        import_labels(decisions, tmp_path / 'third', only='test')


@pytest.mark.parametrize(
    'link', ['other frame', 'patient directory', 'surname directory', 'pool frame']
)
def test_reviewed_recording_follows_its_patient(tmp_path, link):
    names = SURNAMES if link == 'surname directory' else [f'P{n:02}' for n in range(7)]
    labels = write_stills(tmp_path / 'labels', {f'{name}/1': n for n, name in enumerate(names)})
    recordings = [
        write_recording(tmp_path / f'archive/{name}/2026-03-1{n}/procedure.mp4', 10 + n, 20 + n)
        if 'directory' in link
        else write_recording(
            tmp_path / f'archive/{n}.mp4',
            *([10 + n, 20 + n, n] if link == 'pool frame' else [n, 20 + n]),
        )
        for n, name in enumerate(names)
    ]
    if link == 'pool frame':
        mmpolyp.make_pool(tmp_path / 'archive', tmp_path / 'pool')
        frames = list_frames(tmp_path / 'pool')['images']
        first_frames = {image['source']: Path(image['file_name']) for image in frames[::-1]}
        recordings = [first_frames[f'archive/{n}.mp4'] for n in range(7)]
    decisions = write_decisions(tmp_path / 'downloads/decisions.json', recordings)
    import_labels([decisions, labels], tmp_path / 'out')
    splits = load_images(tmp_path / 'out')
    stills = [Path(image['file_name']) for image in splits['train'] if 'source' not in image]
    expected = {names.index(path.parent.name) for path in stills}
    sources = [
        image['source'].removesuffix('/procedure.mp4').removesuffix('.mp4')
        for image in splits['train']
        if 'source' in image
    ]
    assert {int(source[-1]) for source in sources} == expected and 0 < len(expected) < 6


def test_unchanged_suggested_box_is_model_labelled(tmp_path):
    stills = {
        f'{name}.png': draw_marker(make_scene(n), (40, 30, 90, 80)) for n, name in enumerate('ab')
    }
    model = write_marker_model(tmp_path / 'model')
    kept, redrawn = mmpolyp.suggest(
        model, write_files(tmp_path / 'pool', stills), tmp_path / 'next'
    ).frames
    export = shutil.copytree(tmp_path / 'next/images', tmp_path / 'export')
    for frame, shift in ((kept, 0), (redrawn, 4)):
        box = [round(value) + shift for value in frame.boxes[0][:4]]
        write_files(
            export, {frame.name.replace('.jpg', '.xml'): make_voc_xml(box, size=frame.size)}
        )
    import_labels(export, tmp_path / 'out', only='test')
    assert collect_splits(tmp_path / 'out', lambda path: path.name) == {redrawn.name: {'test'}}


def test_evaluation_warns_of_model_labelled_ground_truth(tmp_path):
    decisions = write_decisions(
        tmp_path / 'decisions.json', [write_recording(tmp_path / 'a.mp4', 0, 1)]
    )
    labels = import_labels(decisions, tmp_path / 'labels').train
    detector = mmpolyp.Detector(write_marker_model(tmp_path / 'model'))
    mmpolyp.detect(detector, labels, tmp_path / 'results', draw=False)
    metrics = mmpolyp.evaluate(labels, tmp_path / 'results/detections.json', tmp_path / 'report')
    assert any('A model made the labels of 1 ' in note for note in metrics['notes'])
