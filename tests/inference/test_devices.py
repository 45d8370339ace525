"""Selecting the graph and the backend for a device. ONNX Runtime runs on its CPU provider."""

import json
import os
import platform
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

from helpers.marker_model import (
    MARKER_GRAPH,
    draw_marker,
    generate_negative_frames,
    write_marker_model,
)
from helpers.optional_dependencies import require_onnxruntime
from helpers.recordings import write_test_video
from mmpolyp import Detector, MMPolypError, calibrate
from mmpolyp.cli import main
from mmpolyp.inference.model_directory import load_model, save_model
from mmpolyp.utils.files import read_json

BOX = (1200, 400, 1400, 700)
FRAME = draw_marker(generate_negative_frames(1, (1920, 1080), panel=True)[0][0], BOX)
INT8_SCORE, FLOAT_SCORE = 0.9, 0.8


@pytest.fixture
def model(tmp_path):
    """A model directory that is declared as int8, and whose two graphs give different scores."""
    metadata, weights = load_model(write_marker_model(tmp_path / 'model'))
    text = MARKER_GRAPH.replace('{0.9}', '{0.8}').replace('uint8[1,', 'uint8[batch,')
    float_graph = onnx.parser.parse_model(text).SerializeToString()
    save_model(tmp_path / 'model', replace(metadata, precision='int8'), weights, float_graph)
    return tmp_path / 'model'


def get_marker_score(detector):
    boxes, [score], _ = detector(FRAME)
    np.testing.assert_allclose(boxes, [BOX], atol=10)
    return round(float(score), 3)


def test_device_runs_float_graph(model, monkeypatch):
    require_onnxruntime()
    monkeypatch.setattr(platform, 'machine', lambda: 'AMD64')
    on_device = Detector(model, device='cpu')
    assert get_marker_score(on_device) == FLOAT_SCORE
    assert on_device.digest != Detector(model).digest


def test_arm_runs_float_graph_instead_of_int8(model, monkeypatch):
    for machine in 'AMD64', 'arm64', 'aarch64', 'ARM64':
        monkeypatch.setattr(platform, 'machine', lambda machine=machine: machine)
        expected_score = INT8_SCORE if machine == 'AMD64' else FLOAT_SCORE
        assert get_marker_score(Detector(model)) == expected_score


def test_float_graph_is_kept_when_threshold_changes(model, tmp_path, monkeypatch):
    video = write_test_video(tmp_path / 'a.mp4', generate_negative_frames(5)[0])
    calibrate(model, video, tmp_path / 'new')
    metadata, weights = load_model(tmp_path / 'new')
    save_model(tmp_path / 'new', replace(metadata, threshold=0.1), weights)
    monkeypatch.setattr(platform, 'machine', lambda: 'arm64')  # selects the float graph
    assert get_marker_score(Detector(tmp_path / 'new')) == FLOAT_SCORE


def test_each_graph_is_calibrated_and_runs_with_own_threshold(model, tmp_path, monkeypatch):
    video = write_test_video(tmp_path / 'a.mp4', [FRAME] * 25)
    calibrate(model, video, tmp_path / 'strict')
    calibrate(
        tmp_path / 'strict', video, tmp_path / 'lax', alarms_per_minute=99, false_alarm_time=1
    )
    for machine, score in ('AMD64', INT8_SCORE), ('arm64', FLOAT_SCORE):
        monkeypatch.setattr(platform, 'machine', lambda machine=machine: machine)
        assert Detector(tmp_path / 'strict').threshold == pytest.approx(score + 0.01)
        assert Detector(tmp_path / 'lax').threshold == 0.5
        assert Detector(tmp_path / 'strict', threshold=0.2).threshold == 0.2


def test_float_graph_checksum_is_verified(model):
    (model / 'model.float.onnx').write_bytes((model / 'model.onnx').read_bytes())
    with pytest.raises(MMPolypError, match='model.float.onnx: missing, corrupt'):
        Detector(model, device='cpu')


def test_device_runs_model_without_float_graph(tmp_path):
    require_onnxruntime()
    model = write_marker_model(tmp_path / 'model')
    metadata_record = read_json(model / 'model.json')
    del metadata_record['float_sha256']
    (model / 'model.json').write_text(json.dumps(metadata_record))
    video = write_test_video(
        tmp_path / 'a.mp4', [draw_marker(generate_negative_frames()[0][0], (90, 70, 160, 140))] * 4
    )
    for name, options in ('default', []), ('device', ['--device=cpu']):
        main(['detect', str(model), str(video), f'--out={tmp_path / name}', *options])
    expected = read_json(tmp_path / 'default/detections.json')
    assert len(expected['annotations']) == 4
    assert read_json(tmp_path / 'device/detections.json') == expected


def test_invalid_device_name_is_rejected(model):
    with pytest.raises(MMPolypError, match="invalid device 'gpu'"):
        Detector(model, device='gpu')


@pytest.mark.filterwarnings('ignore:Specified provider')
def test_unavailable_gpu_does_not_fall_back_to_cpu(model, monkeypatch):
    onnxruntime = require_onnxruntime()
    if 'CUDAExecutionProvider' in onnxruntime.get_available_providers():
        pytest.skip('onnxruntime-gpu is installed')
    with pytest.raises(MMPolypError, match='install onnxruntime-gpu'):
        Detector(model, device='tensorrt')
    monkeypatch.setattr(onnxruntime, 'get_available_providers', lambda: ['CUDAExecutionProvider'])
    monkeypatch.setattr(onnxruntime, 'preload_dlls', lambda: None)
    with pytest.raises(MMPolypError, match='cuda failed to initialise'):
        Detector(model, device='cuda:1')


MISSING_ONNXRUNTIME_SCRIPT = """
import os, sys
class FailingFinder:
    def find_spec(name, *_):
        if name == 'onnxruntime':
            raise ImportError(f"disabled: {os.environ['ORT_DISABLE_TELEMETRY']}")
sys.meta_path.insert(0, FailingFinder)
from mmpolyp.cli import main
main(['detect', sys.argv[1], 'a.mp4', '--out=out', '--device=cuda'])
"""


def test_telemetry_is_disabled_before_import_and_error_names_missing_package(model):
    command = [sys.executable, '-c', MISSING_ONNXRUNTIME_SCRIPT, model]
    environment = os.environ | {'ORT_DISABLE_TELEMETRY': '0'}
    process = subprocess.run(command, env=environment, capture_output=True)
    assert process.returncode and b'(disabled: 1); pip install onnxruntime-gpu' in process.stderr
