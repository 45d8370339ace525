"""The code paths that only a GPU takes, on a simulated one."""

import sys

import pytest
import torch

from helpers.training import ROOT, start_process, wait_for_success

GPU_TESTS = [
    'test_fast_loop.py::test_cuda_graphs_follow_the_plain_step[hsl_r50]',
    'test_fast_loop.py::test_step_that_cannot_be_captured_runs_without_a_graph',
    'test_ops.py::test_point_assigner_selects_the_nearest_point[cuda]',
    'test_ppg.py::test_stock_detector_trains_on_pseudo_labels_and_has_gradcam[dino]',
]


@pytest.mark.skipif(torch.__version__ < '2.4', reason='torch < 2.4 has no fused optimiser on a CPU')
def test_gpu_tests_pass_on_simulated_gpu(tmp_path):
    command = sys.executable, '-m', 'helpers.simulated_gpu', 'pytest', f'--basetemp={tmp_path}'
    test_ids = [f'tests/plugin/{test_id}' for test_id in GPU_TESTS]
    process = start_process(*command, *test_ids, PYTHONPATH=str(ROOT / 'tests'))
    assert f'{len(GPU_TESTS)} passed' in wait_for_success(process)
