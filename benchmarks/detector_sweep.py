"""Run PPGHook and Grad-CAM on one config of each of mmdet's families, and print a Markdown table.

    python benchmarks/detector_sweep.py [FAMILY ...]

Each config keeps its modules, pipelines and hooks, but has random weights, small images, fewer
blocks and fewer proposals. It trains for two steps, with a pseudo-labelling round between them.
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
import uuid
from pathlib import Path

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches

# isort: split
import mmdet
from mmdet.models import backbones
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MessageHub
from mmengine.registry import HOOKS

from mmpolyp.analysis.gradcam import GradCAM
from mmpolyp.data.io.images import read_image
from mmpolyp.data.synthetic.clip_writer import write_clips
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.engine.config_completion import set_num_classes
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.ppg import PPGHook
from mmpolyp.training.runner import remove_loops, run_training
from mmpolyp.utils.errors import MMPolypError, summarise_exception

CONFIG_ROOT = Path(mmdet.__file__).parent / '.mim/configs'
# Recipes for other datasets, trackers, and text-prompted and semi-supervised models.
SKIPPED_FAMILIES = re.compile(
    r'_base_|common|misc|.*_example|cityscapes|deepfashion|dsdl|lvis|objects365|openimages'
    r'|pascal_voc|v3det|wider_face|seesaw_loss|instaboost|.*track.*|.*sort|reid|.*_vis|glip'
    r'|.*grounding_dino|soft_teacher'
)
# By default, a family's config is the one with the shortest name.
CONFIG_PATTERNS = {
    'cascade_rcnn': 'cascade-rcnn_r50_fpn_1x_coco.py',
    'cascade_rpn': '*faster-rcnn*',
    'centernet': 'centernet_r18_8xb16*',
    'convnext': 'mask-rcnn*',
    'dcn': 'faster-rcnn_r50-dconv*',
    'dcnv2': 'faster-rcnn_r50-mdconv*',
    'detectors': 'cascade-rcnn_r50-rfp*',
    'dino': 'dino-4scale_r50_8xb2-12e_coco.py',
    'fcos': 'fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    'gcnet': '*gcb*',
    'hrnet': 'faster-rcnn*',
    'libra_rcnn': '*faster-rcnn*',
    'mask2former': 'mask2former_r50_8xb2-lsj-50e_coco.py',
    'nas_fpn': '*nasfpn*',
    'pvt': '*pvt-t*',
    'res2net': 'faster-rcnn*',
    'rtmdet': 'rtmdet_tiny*',
    'simple_copy_paste': '*scp-90k*',
    'ssd': 'ssdlite*',
    'yolox': 'yolox_s*',
}
IMAGE_SIZE = 128
SIZE_KEYS = ('scale', 'img_scale', 'crop_size', 'size', 'target_size', 'random_size_range')
MAX_COUNTS = dict(
    max_per_img=8, nms_pre=100, num=16, topk=8, num_queries=20, max_per_image=8, num_proposals=8
)


@HOOKS.register_module()
class PositiveBoxSizeHook(Hook):
    """A hook that gives CenterNet's and RTMDet's untrained heads boxes with an area."""

    def before_train(self, runner):
        for name, parameter in runner.model.named_parameters():
            if re.search(r'(wh_head\.2|rtm_reg\.\d)\.bias', name):
                parameter.data.fill_(16)


def find_config(family):
    """Return the path of the config that represents ``family``."""
    paths = (CONFIG_ROOT / family).glob(CONFIG_PATTERNS.get(family, '*.py'))
    return min(paths, key=lambda path: ('r50' not in path.name, len(path.name), path.name))


def write_dataset(directory):
    """Write four images with boxes and masks, and return the path of their COCO file."""
    path = write_clips(directory, 4, 60, (IMAGE_SIZE, IMAGE_SIZE), jpeg=True, every=10)
    coco = json.loads(path.read_text())
    boxes = list({box['image_id']: box for box in coco['annotations']}.values())[:4]
    for box in boxes:
        x, y, width, height = box['bbox']
        polygon = [x, y, x + width, y, x + width, y + height]
        box.update(segmentation=[polygon], area=width * height, iscrowd=0)
    images = [image for image in coco['images'] if image['id'] in {b['image_id'] for b in boxes}]
    path.write_text(json.dumps({**coco, 'images': images, 'annotations': boxes}))
    return path


def reduce_model(cfg):
    """Remove the pre-trained weights, and reduce the counts that make a step slow."""
    set_num_classes(cfg, 1)
    cfg.load_from = None
    for node in list(iter_config_dicts(cfg.model)):
        if 'checkpoint' in str(node.get('init_cfg')):
            node['init_cfg'] = None
        node.update({key: None for key in ('pretrained', 'teacher_ckpt') if key in node})
        node.update(
            {key: 0 for key in ('score_thr', 'conf_thr', 'filter_thr', 'mask_thr') if key in node}
        )
        node.update(
            {key: min(node[key], count) for key, count in MAX_COUNTS.items() if key in node}
        )
        if node.get('type') == 'MMSyncBN':  # needs a process group
            node['type'] = 'BN'
        if 'random_size_range' in node:
            node['random_size_range'] = (IMAGE_SIZE, IMAGE_SIZE)
        if node.get('type') == 'BatchFixedSizePad':
            node['size'] = (IMAGE_SIZE, IMAGE_SIZE)
        if isinstance(node.get('teacher_config'), str):
            node['teacher_config'] = str(CONFIG_ROOT.parent / node['teacher_config'])


def reduce_data(cfg, ann_file):
    """Train on ``ann_file`` for two steps, at ``IMAGE_SIZE``."""
    remove_loops(cfg, 'val')
    size = (IMAGE_SIZE, IMAGE_SIZE)
    for node in iter_config_dicts(
        [cfg.train_dataloader, cfg.test_dataloader, cfg.get('custom_hooks')]
    ):
        node.update({key: size for key in SIZE_KEYS if node.get(key)})
        if 'scales' in node:
            node['scales'] = [size]
        if isinstance(node.get('border'), tuple):
            node['border'] = (-IMAGE_SIZE // 2, -IMAGE_SIZE // 2)
        if 'times' in node:
            node['times'] = 1
        if 'ann_file' in node:
            node.update(data_root='', ann_file=str(ann_file), metainfo=dict(classes=('polyp',)))
            node['data_prefix'] = dict(img=str(ann_file.parent))
            if node['type'] == 'CrowdHumanDataset':
                node['type'] = 'CocoDataset'
    cfg.train_dataloader.update(batch_size=2, num_workers=0, persistent_workers=False)
    cfg.train_cfg = dict(type='IterBasedTrainLoop', max_iters=2)
    cfg.train_dataloader.sampler = dict(type='InfiniteSampler')
    cfg.param_scheduler = None
    cfg.optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='SGD', lr=0))
    cfg.default_hooks.checkpoint = None


def run_family(family, ann_file, directory):
    """Return the outcomes of PPG and of Grad-CAM, as table cells."""
    cfg = Config.fromfile(find_config(family))
    reduce_model(cfg)
    reduce_data(cfg, ann_file)
    hook = dict(type='PPGHook', unlabelled=str(ann_file), warmup=0.5, rounds=1, ratio=0.5)
    hook.update(score_thr=-1, similarity_thr=-1, extensions=dict(doubt_thr=1))
    cfg.custom_hooks = [*(cfg.get('custom_hooks') or ()), dict(type='PositiveBoxSizeHook'), hook]
    cfg.update(work_dir=str(directory), experiment_name=uuid.uuid4().hex, randomness=dict(seed=0))
    cfg = Config(cfg.to_dict(), format_python_code=False)
    try:
        runner = run_training(cfg)
    except Exception as error:
        has_stepped = 'train/loss' in MessageHub.get_current_instance().log_scalars
        return (
            f'fails {"after" if has_stepped else "before"} the first step: {describe_error(error)}',
            '',
        )
    hook = next(hook for hook in runner.hooks if isinstance(hook, PPGHook))
    has_trained = hook.records and 'train/loss_cluster' in runner.message_hub.log_scalars
    ppg_outcome = 'trains' if has_trained else 'no pseudo-labels'
    checkpoint = {
        'state_dict': unwrap_model(runner.model).state_dict(),
        'meta': {'cfg': cfg.pretty_text},
    }
    try:
        GradCAM(checkpoint).render_heatmap(read_image(hook.example_path))
    except Exception as error:
        return ppg_outcome, f'fails: {describe_error(error)}'
    return ppg_outcome, 'works'


def describe_error(error):
    """Return the message of a refusal, or the type and the message of any other exception."""
    prefix = '' if isinstance(error, MMPolypError) else f'{type(error).__name__}: '
    return prefix + summarise_exception(error, 250)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('families', nargs='*', metavar='FAMILY', help='default: all')
    all_families = [
        path.name
        for path in sorted(CONFIG_ROOT.iterdir())
        if path.is_dir() and not SKIPPED_FAMILIES.fullmatch(path.name)
    ]
    for backbone in backbones.ResNet, backbones.ResNeXt, backbones.DetectoRS_ResNet:
        settings = backbone.arch_settings
        settings.update({depth: (block, (1, 1, 1, 1)) for depth, (block, _) in settings.items()})
    print('| config | `PPGHook` | `gradcam` |\n|---|---|---|')
    with tempfile.TemporaryDirectory() as directory:
        ann_file = write_dataset(Path(directory, 'data'))
        for family in parser.parse_args().families or all_families:
            with contextlib.redirect_stdout(io.StringIO()):
                outcomes = run_family(family, ann_file, Path(directory, family))
            print(f'| `{family}/{find_config(family).stem}` | {" | ".join(outcomes)} |', flush=True)


if __name__ == '__main__':
    main()
