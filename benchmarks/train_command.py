"""Measure training throughput in tools/train.py, including data loading, against the stock stack.

    python benchmarks/train_command.py COCO [fpsiam realtime] [--batch N] [--workers N] [--steps N]

For FPSiam, the stock run is mmpretrain's SimSiam config with the paper's unfolded pyramid. For the
real-time detector, it is the same network with mmdet's head, a light pipeline of mmdet's
transforms, and AdamW. Stock runs use mmengine's AMP on a GPU, and all start from random weights.
"""

import argparse
import json
import os
import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

import cv2
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from timing import time_process

from mmpolyp.plugin.fpsiam.neck import FPSiamNeck
from mmpolyp.structures.coco_sets import load_coco_with_absolute_paths
from mmpolyp.training import configs
from mmpolyp.training.runner import remove_loops

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / 'tests'))
from helpers.references import get_upstream_path, pool_reference_pyramid  # noqa: E402

SIMSIAM_CONFIG = 'configs/simsiam/simsiam_resnet50_8xb32-coslr-100e_in1k.py'
HAS_GPU = torch.cuda.is_available()
# The default batch size and step count of each task.
DEFAULTS = {
    'fpsiam': (64, 150) if HAS_GPU else (16, 12),
    'realtime': (24, 300) if HAS_GPU else (16, 30),
}


@MODELS.register_module()
class UnfoldedPyramidNeck(FPSiamNeck):
    pool = pool_reference_pyramid


def write_repeated_dataset(coco_path: Path, directory: Path, image_count: int) -> None:
    """Write labels.json, and links in images/, with the images of ``coco_path`` repeated."""
    coco, images, annotations = load_coco_with_absolute_paths(coco_path), [], []
    (directory / 'images').mkdir(parents=True)
    for index, image in enumerate(islice(cycle(coco['images']), image_count)):
        (directory / f'images/{index}.jpg').symlink_to(image['file_name'])
        images.append({**image, 'id': index, 'file_name': f'images/{index}.jpg'})
        boxes = (box for box in coco['annotations'] if box['image_id'] == image['id'])
        annotations += [{**box, 'image_id': index} for box in boxes]
    annotations = [{**box, 'id': index} for index, box in enumerate(annotations)]
    labels = {**coco, 'images': images, 'annotations': annotations}
    (directory / 'labels.json').write_text(json.dumps(labels))


def build_fpsiam_config(directory: Path) -> Config:
    options = {'train_dataloader.dataset.data_root': str(directory / 'images')}
    cfg = configs.load_config('fpsiam_r50', options)
    configs.set_backbone_weights(cfg, None)
    return cfg


def build_stock_fpsiam_config(directory: Path) -> Config:
    cfg = Config.fromfile(get_upstream_path('mmpretrain', SIMSIAM_CONFIG))
    cfg.train_dataloader.dataset = dict(
        type='CustomDataset',
        data_root=str(directory / 'images'),
        with_label=False,
        pipeline=cfg.train_pipeline,
    )
    cfg.model = build_fpsiam_config(directory).model
    cfg.model.neck.type = 'UnfoldedPyramidNeck'
    cfg.custom_imports = dict(imports=['mmpolyp.plugin', Path(__file__).stem])
    cfg.env_cfg.cudnn_benchmark = True
    return cfg


def build_realtime_config(directory: Path) -> Config:
    options = {'train_dataloader.dataset.ann_file': str(directory / 'labels.json')}
    cfg = configs.load_config('realtime_t', options)
    cfg.model.backbone.init_cfg = None
    remove_loops(cfg, 'val')
    return cfg


def build_stock_realtime_config(directory: Path) -> Config:
    cfg = build_realtime_config(directory)
    cfg.model.bbox_head.update(type='RTMDetSepBNHead', loss_bbox=dict(type='GIoULoss'))
    cfg.train_cfg.type = 'EpochBasedTrainLoop'
    cfg.optim_wrapper = dict(type='OptimWrapper', optimizer=dict(type='AdamW', lr=1e-3))
    cfg.train_dataloader.update(pin_memory=HAS_GPU)
    cfg.train_dataloader.dataset.pipeline = [
        dict(type='LoadImageFromFile'),
        dict(type='LoadAnnotations'),
        dict(type='RandomResize', scale=(256, 256), ratio_range=(0.5, 1.4), keep_ratio=True),
        dict(type='RandomCrop', crop_size=(256, 256), allow_negative_crop=True),
        dict(type='YOLOXHSVRandomAug'),
        dict(type='RandomFlip', prob=0.5),
        dict(type='Pad', size=(256, 256)),
        dict(type='PackDetInputs'),
    ]
    return cfg


CONFIG_BUILDERS = {
    'fpsiam': (build_stock_fpsiam_config, build_fpsiam_config),
    'realtime': (build_stock_realtime_config, build_realtime_config),
}


def measure_step_seconds(cfg: Config, work_directory: Path, step_count: int) -> float:
    """Return the mean step time in the last two thirds of an epoch, which are not prefetched."""
    cfg.train_cfg.max_epochs, cfg.default_hooks.checkpoint = 1, None
    cfg.default_hooks.logger.interval = log_interval = step_count // 3
    cfg.log_processor = dict(window_size=log_interval)
    work_directory.mkdir()
    config_path = work_directory / 'config.py'
    cfg.dump(config_path)
    time_process(ROOT / 'tools/train.py', config_path, '--work-dir', work_directory)
    [log_path] = work_directory.glob('*/vis_data/scalars.json')
    return mean(json.loads(line)['time'] for line in log_path.read_text().splitlines()[1:3])


def compare_throughput(
    task: str, coco_path: Path, batch_size: int, step_count: int, worker_count: int | None = None
) -> tuple[float, float]:
    """Return the images/s of the stock stack and of ours."""
    os.environ['PYTHONPATH'] = os.pathsep.join([str(ROOT / 'benchmarks'), *sys.path])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_repeated_dataset(coco_path, directory, step_count * batch_size)
        stock_cfg, our_cfg = (build_config(directory) for build_config in CONFIG_BUILDERS[task])
        # Unless a count is given, the stock stack has every core, and ours chooses.
        stock_workers = worker_count or cv2.getNumberOfCPUs()
        stock_cfg.train_dataloader.update(batch_size=batch_size, num_workers=stock_workers)
        our_cfg.train_dataloader.update(batch_size=batch_size, num_workers=worker_count or 'auto')
        if HAS_GPU:  # mmengine has no mixed precision on a CPU
            stock_cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
        return (
            batch_size / measure_step_seconds(stock_cfg, directory / 'stock', step_count),
            batch_size / measure_step_seconds(our_cfg, directory / 'ours', step_count),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('coco', type=Path, metavar='COCO', help='labelled JPEG images')
    parser.add_argument(
        'tasks', nargs='*', default=list(DEFAULTS), metavar='TASK', help='default: all'
    )
    parser.add_argument('--batch', type=int, metavar='N', help='batch size')
    parser.add_argument('--workers', type=int, metavar='N', help='data loader processes')
    parser.add_argument('--steps', type=int, metavar='N', help='training steps, a multiple of 3')
    args = parser.parse_args()
    for task in args.tasks:
        batch_size, step_count = args.batch or DEFAULTS[task][0], args.steps or DEFAULTS[task][1]
        stock, ours = compare_throughput(task, args.coco, batch_size, step_count, args.workers)
        print(
            f'{task}: stock {stock:.1f} images/s, ours {ours:.1f}: {ours / stock:.2f}x', flush=True
        )


if __name__ == '__main__':
    main()
