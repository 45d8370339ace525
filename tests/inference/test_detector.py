import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from helpers.marker_model import draw_marker, generate_negative_frames, write_marker_model
from mmpolyp import Detector
from mmpolyp.utils.errors import MMPolypError


@pytest.fixture
def model(tmp_path):
    return write_marker_model(tmp_path / 'model')


def test_boxes_are_in_full_frame_coordinates(model):
    [frame], _ = generate_negative_frames(size=(1920, 1080), panel=True)
    frame = draw_marker(frame, (40, 600, 80, 640))  # in the side panel, which is cropped away
    boxes, scores, names = Detector(model)(draw_marker(frame, (1200, 400, 1400, 700)))
    np.testing.assert_allclose(boxes, [[1200, 400, 1400, 700]], atol=10)
    assert scores == pytest.approx([0.9]) and names == ['polyp']


def test_detector_accepts_files_and_array_layouts(model, tmp_path):
    detector, frame = (
        Detector(model),
        draw_marker(generate_negative_frames()[0][0], (100, 70, 160, 140)),
    )
    cv2.imwrite(str(tmp_path / 'a.png'), frame)
    for equivalent_input in (
        tmp_path / 'a.png',
        cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA),
        np.asfortranarray(frame),
    ):
        np.testing.assert_allclose(detector(equivalent_input).boxes, [[100, 70, 160, 140]], atol=2)
    for negative_input in frame[..., 0], np.zeros((1, 1, 3), np.uint8):
        assert detector(negative_input).boxes.shape == (0, 4)
    for invalid_input in frame / 255, frame.transpose(2, 0, 1), [[1, 2]], None:
        with pytest.raises(MMPolypError, match='a frame must be'):
            detector(invalid_input)
    assert Detector(model, threshold=0.95)(frame).names == []


def test_predictions_are_independent_of_previous_frames(model):
    [wide_frame], _ = generate_negative_frames(1, (640, 360), panel=True)
    narrow_frame = np.zeros_like(wide_frame)  # its field of view is inside that of the wide frame
    narrow_frame[60:300, 300:574] = draw_marker(
        generate_negative_frames(1, (274, 240))[0][0], (100, 80, 151, 133)
    )
    detector = Detector(model)
    expected_boxes = detector(narrow_frame).boxes
    detector = Detector(model)
    detector(wide_frame)
    np.testing.assert_array_equal(detector(narrow_frame).boxes, expected_boxes)
    np.testing.assert_allclose(expected_boxes, [[400, 140, 451, 193]], atol=2)


@pytest.mark.parametrize(
    'overrides, message',
    [
        ({'mmpolyp_version': 99}, 'upgrade'),
        ({'size': [0, 128]}, 'size'),
        ({'size': [64, 64]}, 'does not fit'),
        ({'threshold': '0.5'}, 'threshold'),
        ({'runtime': '../other'}, 'runtime'),
        ({'sha256': '0'}, 'checksum mismatch'),
    ],
)
def test_invalid_model_directory_is_rejected(model, overrides, message):
    metadata_path = model / 'model.json'
    metadata_path.write_text(json.dumps(json.loads(metadata_path.read_text()) | overrides))
    with pytest.raises(MMPolypError, match=message):
        Detector(model)(generate_negative_frames()[0][0])


def test_model_json_keeps_released_keys(model):
    expected_keys = (
        'mmpolyp_version classes size keep_ratio threshold runtime precision crop nms_iou vote_iou '
        'config pixels checks float_sha256 float_threshold sha256'
    )
    assert list(json.loads((model / 'model.json').read_text())) == expected_keys.split()


def test_checkpoint_path_error_suggests_export(tmp_path):
    with pytest.raises(MMPolypError, match='mmpolyp export'):
        Detector(tmp_path / 'epoch_1.pth')


def test_detection_imports_neither_torch_nor_telemetry(model):
    script = (
        'import sys, numpy, mmpolyp; mmpolyp.detect;'
        'mmpolyp.Detector(sys.argv[1])(numpy.zeros((9, 9, 3), "uint8")); print(*sys.modules)'
    )
    module_names = subprocess.check_output([sys.executable, '-c', script, model], text=True).split()
    assert 'openvino' in module_names
    forbidden_modules = {
        'torch',
        'mmengine',
        'onnxruntime',
        'openvino_telemetry',
        'openvino.tools.ovc',
    }
    assert not forbidden_modules & set(module_names)


SIGNAL_SCRIPT = """
import signal, sys, mmpolyp
first, second = (mmpolyp.Detector(sys.argv[1]) for _ in range(2))
del first, second
signal.signal(signal.SIGINT, lambda *_: print('handled'))
signal.raise_signal(signal.SIGINT)
"""


def test_signal_handler_runs_after_detectors_are_freed(tmp_path):
    command = [sys.executable, '-c', SIGNAL_SCRIPT, write_marker_model(tmp_path)]
    assert subprocess.check_output(command, text=True) == 'handled\n'
