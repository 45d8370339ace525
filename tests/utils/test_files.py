import ntpath
from types import SimpleNamespace

import pytest

from mmpolyp.utils import files


@pytest.mark.parametrize(
    'path, stored',
    [
        (r'C:\data\a\1.jpg', '../../data/a/1.jpg'),
        (r'D:\data\a\1.jpg', 'D:/data/a/1.jpg'),
        (r'\\archive\endoscopy\1.jpg', '//archive/endoscopy/1.jpg'),
    ],
)
def test_relative_path_resolves_on_any_windows_drive(monkeypatch, path, stored):
    monkeypatch.setattr(files, 'os', SimpleNamespace(path=ntpath, sep='\\'))
    assert files.get_relative_path(path, r'C:\run\out') == stored
    assert ntpath.normpath(ntpath.join(r'C:\run\out', stored)) == path
