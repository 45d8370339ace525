import json
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import mmpolyp.plugin  # noqa: F401

# isort: split
import numpy as np
import onnx
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope

from helpers.marker_model import draw_marker, generate_negative_frames, write_marker_model
from helpers.optional_dependencies import require_onnxruntime
from mmpolyp import Detector
from mmpolyp.cli import main
from mmpolyp.data.fov.network_input import find_input_region
from mmpolyp.data.io.images import write_image
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.export import exporter, tuning
from mmpolyp.export.exporter import export_model
from mmpolyp.export.onnx_graph import TraceableDetector, flatten_feature_map
from mmpolyp.export.quantization import quantise_graph
from mmpolyp.export.validation import ValidationSet
from mmpolyp.inference.backends.openvino import OpenVinoRunner
from mmpolyp.inference.backends.untrusted_config import sanitise_model_config
from mmpolyp.inference.model_directory import load_model
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.structures.coco import save_coco
from mmpolyp.utils.errors import MMPolypError

CONFIG_DIRECTORY = Path(__file__).parents[2] / 'configs'
CLASSES = ('polyp', 'ulcer')
# A subset of the operators that the documentation of TensorRT's ONNX parser lists as supported.
TENSORRT_OPERATORS = """
    Add BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv ConvTranspose Div Equal
    Exp Expand Flatten Gather GreaterOrEqual Identity MaxPool Mul Pad Range Relu Reshape Resize
    Shape Sigmoid Slice Squeeze Sub Tile Transpose Unsqueeze Where
    Erf LayerNormalization MatMul Softmax Split Sqrt
"""
NARROW_BACKBONE = {'model.backbone.base_channels': 4, 'model.backbone.stem_channels': 8}
NARROW_FPN = {'model.neck.in_channels': [16, 32, 64, 128], 'model.neck.out_channels': 16}
CONFIG_OVERRIDES = {
    'realtime_n': {},
    'centernet_r50': NARROW_BACKBONE | {'model.neck.in_channels': 128},
    'retinanet_r50': {
        **NARROW_BACKBONE,
        **NARROW_FPN,
        'model.bbox_head.in_channels': 16,
        'model.bbox_head.feat_channels': 16,
    },
    'dinov2_s': {
        'model.backbone.embed_dim': 12,
        'model.backbone.depth': 2,
        'model.backbone.out_indices': (0, 1),
        'model.neck.in_channels': 24,
    },
    'faster_rcnn_r50': {
        **NARROW_BACKBONE,
        **NARROW_FPN,
        'model.rpn_head.in_channels': 16,
        'model.roi_head.bbox_roi_extractor.out_channels': 16,
        'model.roi_head.bbox_head.in_channels': 16,
        'model.test_cfg.rpn.max_per_img': 30,
    },
}
ONE_STAGE_CONFIGS = ['realtime_n', 'centernet_r50', 'retinanet_r50', 'dinov2_s']


@cache
def build_random_detector(config_name):
    """Return a narrowed shipped config, and a random model whose scores vary across an image."""
    config = Config.fromfile(CONFIG_DIRECTORY / f'{config_name}.py')
    config.merge_from_dict(CONFIG_OVERRIDES[config_name])
    size = (112, 112) if config_name == 'dinov2_s' else (128, 128)
    for node in iter_config_dicts([config.model, config.test_dataloader]):
        node.update({'num_classes': 2} if 'num_classes' in node else {})
        node.update({'scale': size} if node.get('type') == 'ResizePicture' else {})
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(config.model)
    for layer in model.train().modules():
        layer.momentum = 1.0  # one forward pass sets the batch norm statistics
    with torch.no_grad():
        if config_name == 'centernet_r50':
            model.bbox_head.wh_head[-1].bias.fill_(5)
        if config_name == 'retinanet_r50':  # otherwise the scores saturate and the deltas explode
            model.bbox_head.retina_reg.weight.mul_(0.1)
            model.bbox_head.retina_cls.weight.mul_(0.1)
        images = [
            torch.from_numpy(image).permute(2, 0, 1)
            for image in generate_negative_frames(2, size)[0]
        ]
        features = model.extract_feat(model.data_preprocessor({'inputs': images})['inputs'])
        if hasattr(model, 'bbox_head'):
            model.bbox_head(features)
    return config, model.eval()


def save_checkpoint(directory, config_name='realtime_n', config_text=None):
    config, model = build_random_detector(config_name)
    meta = {'cfg': config_text or config.pretty_text, 'dataset_meta': {'classes': CLASSES}}
    torch.save({'meta': meta, 'state_dict': model.state_dict()}, directory / 'epoch_1.pth')
    return directory / 'epoch_1.pth'


@torch.no_grad()
def predict_with_mmdet(config_name, image):
    config, model = build_random_detector(config_name)
    steps = config.test_dataloader.dataset.pipeline
    with DefaultScope.overwrite_default_scope('mmdet'):
        pipeline = Compose([step for step in steps if step['type'] != 'LoadAnnotations'])
    sample = pipeline({'img': image, 'img_id': 0, 'img_path': None})
    batch = {key: [value] for key, value in sample.items()}
    return model.test_step(batch)[0].pred_instances.numpy()


@pytest.fixture(scope='module')
def get_exported_model(tmp_path_factory):
    """A function from a config's name to its model directory, which exports each config once."""

    @cache
    def get_exported_model(config_name):
        directory = tmp_path_factory.mktemp(config_name)
        checkpoint_path = save_checkpoint(directory, config_name)
        main(['export', str(checkpoint_path), f'--out={directory / "model"}', '--threshold=0.06'])
        return directory / 'model'

    return get_exported_model


@pytest.mark.parametrize('config_name', CONFIG_OVERRIDES)
def test_exported_model_matches_mmdet(config_name, get_exported_model):
    detector = Detector(get_exported_model(config_name))
    assert detector.metadata.runtime == ('onnx' if config_name in ONE_STAGE_CONFIGS else 'torch')
    for size in (230, 170), (150, 200), (1920, 1080):
        has_panel = size == (1920, 1080)
        [image], _ = generate_negative_frames(1, size, panel=has_panel)
        boxes, scores, names = detector(image)
        expected = predict_with_mmdet(config_name, image)
        x1, y1, x2, y2 = find_input_region(image)
        assert (x1 > 600) == has_panel
        expected.bboxes = expected.bboxes.clip((x1, y1) * 2, (x2, y2) * 2)
        expected = expected[(expected.bboxes[:, 2:] > expected.bboxes[:, :2]).all(1)]
        np.testing.assert_allclose(scores[:10], expected.scores[:10], atol=1e-3)
        for box, label in zip(expected.bboxes[:5], expected.labels, strict=False):
            same_class_boxes = boxes[np.array(names) == CLASSES[label]]
            assert np.abs(same_class_boxes - box).max(1).min() < size[0] / 2000


@pytest.mark.parametrize('config_name', CONFIG_OVERRIDES)
def test_exported_model_contains_no_paths(config_name, get_exported_model):
    model = get_exported_model(config_name)
    for path in model.iterdir():
        for text in str(model.parent), 'epoch_1', 'site-packages', 'data/labelled', 'timm://':
            assert text.encode() not in path.read_bytes()


@pytest.mark.parametrize('config_name', ONE_STAGE_CONFIGS)
def test_float_graph_meets_tensorrt_constraints(config_name, get_exported_model):
    graph = onnx.load(get_exported_model(config_name) / 'model.float.onnx').graph
    assert {node.op_type for node in graph.node} <= set(TENSORRT_OPERATORS.split())
    uint8_consumers = [
        (node.op_type, node.attribute[0].i) for node in graph.node if 'image' in node.input
    ]
    assert uint8_consumers == [('Cast', onnx.TensorProto.FLOAT)]


@pytest.mark.parametrize('config_name', ONE_STAGE_CONFIGS)
def test_batched_float_graph_on_onnxruntime_matches_openvino(config_name, get_exported_model):
    onnxruntime = require_onnxruntime()
    model = get_exported_model(config_name)
    detector, (frames, _) = Detector(model), generate_negative_frames(3, (230, 170))
    batch = np.stack([detector.network_input(frame)[0] for frame in frames])
    session = onnxruntime.InferenceSession(model / 'model.float.onnx')
    for image, boxes, scores in zip(batch, *session.run(None, {'image': batch}), strict=True):
        expected_boxes, expected_scores = detector.network.run_graph(image)
        np.testing.assert_allclose(boxes, expected_boxes, atol=0.1, rtol=1e-3)
        assert np.isclose(scores, expected_scores, atol=1e-3).mean() > 0.999  # tied peaks differ
    actual, expected = Detector(model, device='cpu')(frames[0]), detector(frames[0])
    np.testing.assert_allclose(actual.boxes[0], expected.boxes[0], atol=0.1)


def test_cached_network_and_its_replicas_match_the_compiled_one(
    get_exported_model, tmp_path, monkeypatch
):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path))
    model = get_exported_model(ONE_STAGE_CONFIGS[0])
    graph = (model / 'model.onnx').read_bytes()
    image = Detector(model).network_input(generate_negative_frames()[0][0])[0]
    cached = OpenVinoRunner(graph, 2, use_cache=True)
    expected_outputs = OpenVinoRunner(graph, 2)(image)
    for runner in cached, *cached.replicas:
        for output, expected in zip(runner(image), expected_outputs, strict=True):
            np.testing.assert_allclose(output, expected, rtol=1e-4, atol=1e-3)


def test_deformable_detector_is_exported_for_pytorch(tmp_path):
    config = Config(build_random_detector('retinanet_r50')[0].to_dict())
    config.model.backbone.update(dcn=dict(type='DCNv2'), stage_with_dcn=(False, False, False, True))
    with DefaultScope.overwrite_default_scope('mmdet'):
        state_dict = MODELS.build(config.model).state_dict()
    meta = {'cfg': config.pretty_text, 'dataset_meta': {'classes': CLASSES}}
    torch.save({'meta': meta, 'state_dict': state_dict}, tmp_path / 'epoch_1.pth')
    assert export_model(tmp_path / 'epoch_1.pth', tmp_path / 'model').runtime == 'torch'
    assert Detector(tmp_path / 'model')(np.zeros((96, 96, 3), np.uint8)).boxes.shape[1] == 4


def test_export_fits_threshold_and_failed_export_keeps_previous_model(tmp_path):
    val_path = write_clips(tmp_path / 'val', 1, 24, (128, 112), classes=(), jpeg=True)
    checkpoint_path, model = save_checkpoint(tmp_path), tmp_path / 'model'
    metadata = export_model(checkpoint_path, model, val=val_path, false_positive_rate=0.25)
    detector, image_paths = Detector(model), val_path.parent.rglob('*.jpg')
    false_positive_count = sum(bool(detector(path).names) for path in image_paths)
    assert 0 < false_positive_count <= 6 and metadata.precision == 'fp32'
    with pytest.raises(MMPolypError, match='--overwrite'):
        export_model(checkpoint_path, model)
    other_class_path = write_clips(tmp_path / 'other', 1, 24, (128, 112), classes=['cancer'])
    with pytest.raises(MMPolypError, match="'cancer' is not among"):
        export_model(checkpoint_path, model, val=other_class_path, overwrite=True)
    assert load_model(model)[0] == metadata


def test_export_fits_threshold_for_each_graph(tmp_path, monkeypatch):
    val_path = write_clips(tmp_path / 'val', 1, 24, (128, 112), classes=(), jpeg=True)

    def select_int8(detector, weights, validation_set, **options):
        images, box = (
            validation_set.ground_truth['images'],
            {'category_id': 1, 'bbox': [0, 0, 9, 9]},
        )
        results = {
            precision: [box | {'image_id': image['id'], 'score': score} for image in images]
            for precision, score in (('int8', 0.6), ('fp32', 0.7))
        }
        return replace(detector.metadata, precision='int8'), weights, results

    monkeypatch.setattr(exporter, 'select_crop_and_precision', select_int8)
    export_model(save_checkpoint(tmp_path), tmp_path / 'model', val=val_path)
    metadata, _ = load_model(tmp_path / 'model')
    assert (metadata.threshold, metadata.float_threshold) == (0.600001, 0.700001)


def test_export_rejects_graph_that_differs_from_pytorch(tmp_path, monkeypatch):
    forward = TraceableDetector.forward
    monkeypatch.setattr(TraceableDetector, 'forward', lambda self, x: forward(self, x.flip(3)))
    with pytest.raises(MMPolypError, match="differ from PyTorch's"):
        export_model(save_checkpoint(tmp_path), tmp_path / 'model')
    assert not list((tmp_path / 'model').glob('model.*'))


@pytest.mark.filterwarnings('ignore::DeprecationWarning')
def test_int8_graph_is_smaller_and_matches_fp32(tmp_path):
    class SmallNetwork(torch.nn.Sequential):
        def forward(self, image):
            outputs = super().forward(image.permute(0, 3, 1, 2).float() / 128 - 1)
            return flatten_feature_map(outputs)[0].split(4, 1)

    torch.manual_seed(0)
    conv, relu = torch.nn.Conv2d, torch.nn.ReLU()
    network = SmallNetwork(
        conv(3, 32, 3), relu, conv(32, 32, 3, groups=32), conv(32, 32, 3), conv(32, 5, 1)
    )
    images, _ = generate_negative_frames(3, (64, 64))
    example = torch.from_numpy(images[0][None])
    torch.onnx.export(network, (example,), tmp_path / 'network.onnx', dynamo=False)
    fp32_graph = (tmp_path / 'network.onnx').read_bytes()
    int8_graph = quantise_graph(fp32_graph, images)
    expected = network(example)[0].detach().numpy()
    error = np.abs(OpenVinoRunner(int8_graph)(images[0])[0] - expected).mean()
    assert 0 < error < 0.03 * expected.std() and len(int8_graph) < 0.4 * len(fp32_graph)


def test_int8_calibration_samples_only_positive_frames(tmp_path):
    [negative], _ = generate_negative_frames(1, (128, 128))
    write_image(tmp_path / 'negative.png', negative)
    write_image(tmp_path / 'lesion.png', draw_marker(negative, (10, 60, 50, 90)))
    images = [{'id': n, 'file_name': 'lesion.png' if n == 7 else 'negative.png'} for n in range(20)]
    boxes = [{'image_id': 7, 'category_id': 1, 'bbox': [10, 60, 40, 30]}]
    coco = {'images': images, 'annotations': boxes, 'categories': [{'id': 1, 'name': 'polyp'}]}
    save_coco(tmp_path / 'val.json', coco)
    detector = Detector(write_marker_model(tmp_path))
    validation_set = ValidationSet(tmp_path / 'val.json', ['polyp'], 100)
    inputs = validation_set.sample_inputs(detector.network_input, 4)
    assert [len(detector(image).boxes) for image in inputs] == [1]


@pytest.mark.parametrize('int8_shift, expected_precision', [(0, 'int8'), (20, 'fp32')])
def test_int8_and_cropping_are_selected_only_without_ap_drop(
    tmp_path, monkeypatch, int8_shift, expected_precision
):
    """The markers are in the side panel, so cropping to the field of view removes them."""
    [frame], _ = generate_negative_frames(1, (256, 128), panel=True)
    write_image(tmp_path / 'a.png', draw_marker(frame, (10, 60, 50, 90)))
    images = [{'id': n, 'file_name': 'a.png'} for n in range(30)]
    boxes = [{'image_id': n, 'category_id': 3, 'bbox': [10, 60, 40, 30]} for n in range(30)]
    coco = {'images': images, 'annotations': boxes, 'categories': [{'id': 3, 'name': 'Polyp'}]}
    save_coco(tmp_path / 'val.json', coco)
    detector = Detector(write_marker_model(tmp_path))

    def predict_shifted_boxes(image, min_score):
        return detector.network(np.roll(image, int8_shift, 0), min_score)

    monkeypatch.setattr(tuning, 'quantise_graph', lambda *_: b'int8')
    monkeypatch.setattr(tuning, 'build_network', lambda *_: predict_shifted_boxes)
    validation_set = ValidationSet(tmp_path / 'val.json', ['polyp'], 100)
    metadata, weights, results = tuning.select_crop_and_precision(
        detector, b'fp32', validation_set, try_int8=True, try_full_frame=True
    )
    assert metadata.crop is False
    assert metadata.precision == weights.decode() == expected_precision
    assert set(results) == {'fp32', expected_precision}


@pytest.mark.parametrize(
    'backbone',
    [
        {'type': 'os.system'},
        {'type': 'this'},
        {'type': 'BertModel', 'name': 'bert-base-uncased'},
        {'nms': {'type': 'print(1)'}},
        {'type': 'TimmBackbone', 'model_name': 'hf-hub:someone/model'},
        {'type': 'mmpretrain.TIMMBackbone', 'norm_layer': 'os.system'},
    ],
)
def test_sanitiser_rejects_untrusted_types_and_values(backbone):
    with pytest.raises(MMPolypError, match='the model config'):
        sanitise_model_config({'type': 'RetinaNet', 'backbone': backbone})


def test_sanitiser_drops_keys_that_open_files():
    options = {'pretrained': True, 'checkpoint_path': 'a', 'init_cfg': {'type': 'Pretrained'}}
    options['teacher_ckpt'] = 'b'
    assert sanitise_model_config({'type': 'TimmBackbone', **options}) == {'type': 'TimmBackbone'}


def test_checkpoint_and_model_directory_cannot_run_code(tmp_path):
    sentinel_path, model = tmp_path / 'sentinel', tmp_path / 'model'
    config_text = build_random_detector('centernet_r50')[0].pretty_text
    config_text += f'\nopen({os.fspath(sentinel_path)!r}, "w")'
    config_text += '\ncustom_imports = dict(imports=["missing"])'
    export_model(save_checkpoint(tmp_path, 'centernet_r50', config_text), model, runtime='torch')
    record = json.loads((model / 'model.json').read_text())
    record['config']['neck'] = {'type': 'builtins.open', 'file': str(sentinel_path), 'mode': 'w'}
    (model / 'model.json').write_text(json.dumps(record))
    with pytest.raises(MMPolypError, match='not a registered detector module'):
        Detector(model)
    assert not sentinel_path.exists()


@pytest.mark.parametrize(
    'old, new, message',
    [
        ('model = ', 'other = ', 'no literal model config'),
        ('bbox_head=', 'head=', 'not a detector'),
        ('num_classes=2', 'num_classes=3', 'weights do not match'),
        ("'ResizePicture'", "'RandomCenterCropPad'", 'only one Resize'),
    ],
)
def test_invalid_checkpoint_error_names_file_and_cause(tmp_path, old, new, message):
    config_text = build_random_detector('centernet_r50')[0].pretty_text.replace(old, new)
    with pytest.raises(MMPolypError, match=f'epoch_1.pth: .*{message}'):
        export_model(save_checkpoint(tmp_path, 'centernet_r50', config_text), tmp_path / 'model')
