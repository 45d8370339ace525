import subprocess
import sys
from importlib import metadata

import pytest

from mmpolyp.cli import COMMANDS, main


def test_doctor_prints_fix_for_incompatible_version(capsys, monkeypatch):
    main(['doctor'])
    assert 'trains in' in capsys.readouterr().out
    get_version = metadata.version
    monkeypatch.setattr(
        metadata, 'version', lambda name: '2.28.0' if name == 'mmdet' else get_version(name)
    )
    with pytest.raises(SystemExit):
        main(['doctor'])
    assert "pip install 'mmdet==3.3.0'" in capsys.readouterr().out


def test_help_does_not_import_torch():
    program = """
import contextlib, sys
from mmpolyp.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, '--help'])
assert not {'torch', 'mmengine'} & sys.modules.keys()
"""
    process = subprocess.run([sys.executable, '-c', program], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count('usage:') == len(COMMANDS)
