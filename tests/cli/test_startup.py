"""Commands import only what they need."""

import sys

import torch

from helpers.training import load_weights_only, start_process, wait_for_success


def test_convert_loads_no_models(tmp_path):
    torch.save({'state_dict': {'backbone.weight': torch.ones(2)}}, tmp_path / 'run.pth')
    program = """
import gc, sys
from mmpolyp.cli import main
main(['convert', *sys.argv[1:]])
assert gc.isenabled() and not {'mmdet', 'mmengine.runner'} & sys.modules.keys()
"""
    command = sys.executable, '-c', program, tmp_path / 'run.pth', tmp_path / 'out.pth'
    wait_for_success(start_process(*command))
    assert load_weights_only(tmp_path / 'out.pth')['state_dict']['weight'].tolist() == [1, 1]
