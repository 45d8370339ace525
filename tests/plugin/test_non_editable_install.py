"""The scripts in tools/ after ``pip install .``, when the package is outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

from helpers.training import ROOT, find_free_port, start_process


def install_in_venv(directory):
    """Install the built package into a new venv that shares our dependencies; return its Python."""
    source = directory / 'source'
    for name in ('mmpolyp', 'configs'):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('setup.py', 'README.md'):
        shutil.copy(ROOT / name, source)
    venv.create(directory / 'venv', symlinks=True)
    [site_packages] = map(Path, site.getsitepackages([directory / 'venv'])[:1])
    command = [sys.executable, 'setup.py', '-q', 'build_py', '--build-lib', site_packages]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    dependencies = [path for path in sys.path if os.path.basename(path) == 'site-packages']
    (site_packages / 'dependencies.pth').write_text('\n'.join(dependencies))
    return directory / 'venv/bin/python'


def test_dist_train_resolves_bundled_config_and_reports_missing_data_once(tmp_path):
    python = install_in_venv(tmp_path)
    (tmp_path / 'custom.py').write_text("_base_ = 'mmpolyp::fpsiam_r50.py'")
    missing_path = tmp_path / 'frames'
    arguments = tmp_path / 'custom.py', 2, '--work-dir', tmp_path / 'run', '--cfg-options'
    arguments += (f'train_dataloader.dataset.data_root={missing_path}',)
    process = start_process(
        'tools/dist_train.sh', *arguments, PORT=find_free_port(), PYTHON=str(python)
    )
    output = process.communicate(timeout=300)[0]
    assert process.returncode and 'Traceback' not in output, output
    assert output.count(f'{missing_path}: no such') == 1 and len(output.splitlines()) < 20
    assert output.endswith(f'mmpolyp frames RECORDINGS --out {missing_path}\n')
