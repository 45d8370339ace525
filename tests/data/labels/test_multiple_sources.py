"""Importing several sources at once, and mapping their classes."""

import shutil
from pathlib import Path

import pytest

from helpers.label_sets import (
    BOX,
    get_diagnostic_subjects,
    make_random_image,
    make_voc_xml,
    write_files,
)
from mmpolyp.cli import main
from mmpolyp.data.labels.importer import import_labels
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import get_unique_names

OTHER_BOX = (30, 5, 70, 40)


def write_voc_dataset(directory, seeds, name='polyp', box=BOX, stem='s{}x'.format):
    files = {f'{stem(seed)}.png': make_random_image(seed) for seed in seeds}
    return write_files(
        directory, files | {f'{stem(seed)}.xml': make_voc_xml(box, name=name) for seed in seeds}
    )


def write_yolo_dataset(directory, seeds, stem='y{}x'.format, prefix=''):
    files = {f'{prefix}images/{stem(seed)}.png': make_random_image(seed) for seed in seeds}
    labels = {f'{prefix}labels/{stem(seed)}.txt': '0 .5 .5 .5 .5' for seed in seeds}
    return write_files(directory, files | labels | {'classes.txt': 'Polyp'})


def load_images(output_directory):
    """Return each image's record with its split, boxes and classes, by its path."""
    images = {}
    for split in ('train', 'val', 'test'):
        coco = load_coco_with_absolute_paths(output_directory / f'{split}.json')
        names = {category['id']: category['name'] for category in coco['categories']}
        for image in coco['images']:
            boxes = [box for box in coco['annotations'] if box['image_id'] == image['id']]
            assert image['file_name'] not in images
            images[image['file_name']] = image | {
                'split': split,
                'boxes': [box['bbox'] for box in boxes],
                'classes': [names[box['category_id']] for box in boxes],
            }
    return images


def load_splits(output_directory):
    return {name: image['split'] for name, image in load_images(output_directory).items()}


def test_added_source_joins_classes_and_preserves_splits(tmp_path):
    first, second = (
        write_voc_dataset(tmp_path / 'a', range(20)),
        write_yolo_dataset(tmp_path / 'b', range(20, 40)),
    )
    import_labels(first, tmp_path / 'alone')
    main(['import', str(first), str(second), '--out', str(tmp_path / 'both')])
    images = load_images(tmp_path / 'both')
    assert len(images) == 40 and {c for i in images.values() for c in i['classes']} == {'polyp'}
    assert load_splits(tmp_path / 'alone').items() <= load_splits(tmp_path / 'both').items()
    test_sources = {image['labelled_in'] for image in images.values() if image['split'] == 'test'}
    assert test_sources == {'a', 'b'}


@pytest.mark.parametrize('only', [None, 'test'])
def test_later_source_overrides_duplicate_images(tmp_path, only):
    first = write_voc_dataset(tmp_path / 'a', range(10))
    second = write_voc_dataset(tmp_path / 'b', range(3), box=OTHER_BOX, stem='export{}z'.format)
    result = import_labels([first, second], tmp_path / 'out', only=only)
    boxes = [image['boxes'] for image in load_images(tmp_path / 'out').values()]
    assert len(boxes) == 10 and boxes.count([[30, 5, 40, 35]]) == 3
    assert len(
        get_diagnostic_subjects(result, 'labelled twice')
    ) == 3 and not get_diagnostic_subjects(result, 'duplicates')
    twice = import_labels([first, first], tmp_path / 'twice', only=only)
    assert sum(twice.images.values()) == 10


def test_patient_in_two_sources_stays_in_one_split(tmp_path):
    presplit_source = write_yolo_dataset(
        tmp_path / 'b', range(50, 54), 'patient{}_a'.format, 'test/'
    )
    write_yolo_dataset(presplit_source, range(54, 58), 'patient{}_a'.format, 'train/')
    other_source = write_voc_dataset(
        tmp_path / 'a', range(8), stem=lambda seed: f'patient{50 + seed}_b'
    )
    import_labels([other_source, presplit_source], tmp_path / 'out')
    splits_by_patient = {}
    for image in load_images(tmp_path / 'out').values():
        splits_by_patient.setdefault(image['patient'], set()).add(image['split'])
    assert len(splits_by_patient) == 8 and all(
        len(splits) == 1 for splits in splits_by_patient.values()
    )
    assert list(splits_by_patient.values()).count({'test'}) == 4


def test_small_source_matches_patients_of_other_source(tmp_path):
    surnames = ['ash', 'birch', 'cedar', 'elm', 'fir', 'oak', 'pine', 'yew']
    first = write_voc_dataset(
        tmp_path / 'a', range(16), stem=lambda seed: f'{surnames[seed % 8]}_{seed}'
    )
    second = write_voc_dataset(
        tmp_path / 'b', range(16, 23), stem=lambda seed: f'{surnames[seed % 8]}_{seed}'
    )
    import_labels([first, second], tmp_path / 'out')
    pairs = {
        (Path(n).stem.split('_')[0], split) for n, split in load_splits(tmp_path / 'out').items()
    }
    assert len(pairs) == len(surnames)


@pytest.mark.parametrize(
    ('source', 'stem'), [('patient{}', 's{}x'), ('clip{}', '{:04}'), ('task{}', 'frame_{:06}')]
)
def test_source_name_defines_patient_or_video(tmp_path, source, stem):
    sources = [
        write_voc_dataset(
            tmp_path / source.format(k), range(k, 30, 3), stem=lambda n: stem.format(n // 3)
        )
        for k in range(3)
    ]
    result = import_labels(sources, tmp_path / 'out')
    pairs = {
        (image['labelled_in'], image['split']) for image in load_images(tmp_path / 'out').values()
    }
    assert len(pairs) == 3 and set(result.images.values()) == {10}


def test_patient_pattern_must_match_in_some_source(tmp_path):
    sources = [
        write_voc_dataset(tmp_path / 'a', range(4)),
        write_yolo_dataset(tmp_path / 'b', range(4, 8)),
    ]
    result = import_labels(sources, tmp_path / 'out', patient=r's\d')
    assert len(get_diagnostic_subjects(result, 'no patient')) == 4
    with pytest.raises(MMPolypError, match='matches no name'):
        import_labels(sources, tmp_path / 'typo', patient=r'z\d')


def test_class_mapping_renames_merges_and_drops(tmp_path):
    names = ('adenoma', 'Hyperplastic', 'cancer')
    sources = [
        write_voc_dataset(tmp_path / name, range(5 * k, 5 * k + 5), name)
        for k, name in enumerate(names)
    ]
    shutil.copytree(sources.pop(), sources[0], dirs_exist_ok=True)
    assert get_diagnostic_subjects(import_labels(sources, tmp_path / 'plain'), 'only some sources')
    changes = ['adenoma=polyp', 'hyperplastic=Polyp', 'cancer=']
    main(['import', *map(str, sources), '--out', str(tmp_path / 'out'), '--classes', *changes])
    assert [image['classes'] for image in load_images(tmp_path / 'out').values()] == [
        ['polyp']
    ] * 10
    with pytest.raises(MMPolypError, match="no class 'adenom'"):
        import_labels(sources, tmp_path / 'typo', classes={'adenom': 'polyp'})


def test_source_names_are_shortest_unique_suffixes():
    paths = ['/x/a/labels.json', '/x/b/labels.json', '/x/c']
    assert get_unique_names(paths) == ['a/labels.json', 'b/labels.json', 'c']
