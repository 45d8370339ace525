"""Narrow versions of mmdet's own configs, with their datasets, pipelines and hooks."""

import uuid

from mmengine.config import Config

from helpers.references import get_upstream_path
from helpers.training import TINY_RESNET
from mmpolyp.plugin.compat.policy_scope import iter_config_dicts
from mmpolyp.plugin.engine.config_completion import set_num_classes
from mmpolyp.training.runner import remove_loops

SIZE = (64, 64)
RESNET_CHANNELS = [16, 32, 64, 128]
STOCK_CONFIGS = {
    'fcos': ('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py', {'bbox_head.stacked_convs': 1}),
    'cascade_mask_rcnn': (
        'cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py',
        {'roi_head.mask_head.conv_out_channels': 8, 'train_cfg.rpn_proposal.max_per_img': 4}
        | {f'roi_head.bbox_head.{stage}.fc_out_channels': 8 for stage in range(3)},
    ),
    'yolox': (
        'yolox/yolox_s_8xb8-300e_coco.py',
        {'backbone.widen_factor': 0.125, 'neck.in_channels': [32, 64, 128]},
    ),
    'dino': (
        'dino/dino-4scale_r50_8xb2-12e_coco.py',
        {'encoder.num_layers': 1, 'decoder.num_layers': 1, 'num_queries': 8}
        | {'dn_cfg.group_cfg.num_dn_queries': 2},
    ),
}


def build_stock_config(name, ann_file, work_dir):
    """Return ``STOCK_CONFIGS[name]``, with two steps of two images of ``ann_file``."""
    path, options = STOCK_CONFIGS[name]
    cfg = Config.fromfile(get_upstream_path('mmdet', f'configs/{path}'))
    cfg.merge_from_dict({f'model.{key}': value for key, value in options.items()})
    if cfg.model.backbone.type == 'ResNet':
        cfg.model.backbone.update(TINY_RESNET)
        cfg.model.neck.in_channels = RESNET_CHANNELS[-len(cfg.model.neck.in_channels) :]
    set_num_classes(cfg, 2)
    for node in iter_config_dicts(cfg.model.test_cfg):
        limits = dict(score_thr=0, max_per_img=2)
        node.update({key: value for key, value in limits.items() if key in node})
    remove_loops(cfg, 'val')
    for node in iter_config_dicts([cfg.train_dataloader, cfg.test_dataloader]):
        sizes = dict(scale=SIZE, img_scale=SIZE, scales=[SIZE], border=(-32, -32), crop_size=SIZE)
        node.update({key: value for key, value in sizes.items() if key in node})
        if 'ann_file' in node:
            node.update(data_root='', ann_file=str(ann_file), indices=4)
            node['data_prefix'] = dict(img=str(ann_file.parent))
            node['metainfo'] = dict(classes=('polyp', 'ulcer'))
    for loader in cfg.train_dataloader, cfg.test_dataloader:
        loader.update(batch_size=2, num_workers=0, persistent_workers=False)
    cfg.train_cfg.max_epochs = 1
    cfg.update(work_dir=str(work_dir), experiment_name=uuid.uuid4().hex, randomness=dict(seed=0))
    return Config(cfg.to_dict(), format_python_code=False)
