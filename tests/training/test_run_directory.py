import pytest

from mmpolyp.training.run_directory import locate_model


@pytest.fixture
def run_directory(tmp_path):
    for name in ('fit.json', 'data/train.json', 'model/model.json'):
        path = tmp_path / 'run' / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / 'run'


def test_locate_model_accepts_run_model_and_symlink(run_directory, tmp_path):
    model_directory, link = run_directory / 'model', tmp_path / 'link'
    link.symlink_to(model_directory)
    assert locate_model(run_directory) == (model_directory, run_directory)
    assert locate_model(model_directory) == (model_directory, run_directory)
    assert locate_model(link) == (link, run_directory)


@pytest.mark.parametrize('missing_file', ['fit.json', 'data/train.json'])
def test_locate_model_recognises_incomplete_run(run_directory, missing_file):
    (run_directory / missing_file).unlink()
    assert locate_model(run_directory) == (run_directory / 'model', run_directory)


def test_locate_model_finds_no_run_beside_bare_model(run_directory):
    (run_directory / 'fit.json').unlink()
    (run_directory / 'data/train.json').unlink()
    assert locate_model(run_directory) == (run_directory / 'model', None)
