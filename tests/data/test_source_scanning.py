"""Source scanning, which ``detect``, ``frames`` and ``suggest`` have in common."""

import pytest

from mmpolyp.data.pool.index import write_pool_index
from mmpolyp.data.sources.media_files import SourceKind, scan_sources
from mmpolyp.utils.errors import MMPolypError


@pytest.fixture
def root(tmp_path):
    names = ['a.jpg', 'jan/M1.mp4', 'feb/M1.mp4', 'labels.json', 'pool/sheet.jpg']
    for name in [*names, 'results/detections.json', 'results/drawn/M1.mp4']:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    write_pool_index(tmp_path / 'pool', [])
    return tmp_path


def test_sources_are_classified_named_and_deduplicated(root):
    names = ['a.jpg', 'jan/M1.mp4', 'feb/M1.mp4', 'labels.json', 'pool', 'jan', 'feb/../jan']
    sources = scan_sources([root / name for name in names])
    assert [(name, contents.kind) for name, contents in sources] == [
        ('a.jpg', SourceKind.STILL),
        ('jan/M1.mp4', SourceKind.RECORDING),
        ('feb/M1.mp4', SourceKind.RECORDING),
        ('labels.json', SourceKind.COCO_FILE),
        ('pool', SourceKind.POOL),
        ('jan', SourceKind.DIRECTORY),
    ]


def test_directory_skips_pool_files_detect_outputs_and_ignored_paths(root):
    [(_, contents)] = scan_sources([root], ignored_paths=[root / 'feb'])
    assert contents.stills == ['a.jpg'] and contents.recordings == ['jan/M1.mp4']
    assert contents.pools == ['pool']
    assert [(item.code, item.path) for item in contents.get_diagnostics()] == [
        ('detect-output', 'results/drawn'),
        ('unsupported-file', 'labels.json'),
        ('unsupported-file', 'results/detections.json'),
    ]


def test_missing_source_is_rejected(root):
    with pytest.raises(MMPolypError, match='missing.mp4: no such file'):
        scan_sources([root, root / 'missing.mp4'])
