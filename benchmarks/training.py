"""Time a training step against the stock stack, on a GPU if one is available.

    python benchmarks/training.py [fpsiam hsl faster_rcnn retinanet centernet] [--batch N]

Each variant runs in a separate process, because our optimiser wrapper reconfigures the allocator.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope
from mmengine.structures import BaseDataElement, InstanceData

from mmpolyp.training.configs import load_config, set_backbone_weights

sys.path.append(str(Path(__file__).parents[1] / 'tests'))
from helpers.references import get_upstream_path, pool_reference_pyramid

# The first variant of each task is its baseline.
VARIANTS = {
    'fpsiam': ['stock, unfolded pyramid', 'unfolded pyramid, our precision and layout', 'ours'],
    'hsl': ["stock, mmselfsup's DenseCL", 'ours'],
    'faster_rcnn': ["stock, torchvision's RoIAlign", 'ours'],
    'retinanet': ['stock', 'ours'],
    'centernet': ['stock', 'ours'],
}
DENSECL_CONFIG = 'configs/selfsup/densecl/densecl_resnet50_8xb32-coslr-200e_in1k.py'


def generate_batch(cfg, batch_size):
    """Return a random batch: images with one box for a detector, otherwise pairs of views."""
    from mmdet.structures import DetDataSample

    if cfg.default_scope != 'mmdet':
        views = list(torch.randint(256, (2, batch_size, 3, 224, 224), dtype=torch.uint8))
        samples = [BaseDataElement(metainfo=dict(video=i, time=0)) for i in range(batch_size)]
        return {'inputs': views, 'data_samples': samples}
    gt_boxes = torch.tensor([[90.0, 120, 260, 300]])
    gt_instances = InstanceData(bboxes=gt_boxes, labels=torch.tensor([0]))
    metainfo = {'img_shape': (480, 480), 'scale_factor': (1, 1)}
    samples = [
        DetDataSample(gt_instances=gt_instances, metainfo=metainfo) for _ in range(batch_size)
    ]
    return {
        'inputs': list(torch.randint(256, (batch_size, 3, 480, 480), dtype=torch.uint8)),
        'data_samples': samples,
    }


def benchmark_variant(task, variant, batch_size, step_count):
    """Return images/s in the median step, the peak memory in MB, and a summary of the settings."""
    MMLogger.get_instance('benchmark', log_level='ERROR')
    device = 'cuda' if torch.cuda.is_available() else 'cpu'
    cfg = load_config(f'{task}_r50')
    if 'DenseCL' in variant:
        cfg = load_config(get_upstream_path('mmselfsup', DENSECL_CONFIG))
    elif variant.startswith('stock'):
        cfg.optim_wrapper = dict(type='OptimWrapper', optimizer=cfg.optim_wrapper.optimizer)
    if 'RoIAlign' in variant:
        cfg.model.roi_head.bbox_roi_extractor.roi_layer.use_torchvision = True
    frozen_stages = cfg.model.backbone.get('frozen_stages', -1)
    set_backbone_weights(cfg, None)
    cfg.model.backbone.frozen_stages, cfg.optim_wrapper.optimizer.lr = frozen_stages, 1e-5
    torch.backends.cudnn.benchmark = cfg.env_cfg.cudnn_benchmark or task == 'hsl'
    init_default_scope(cfg.default_scope)
    model = MODELS.build(cfg.model)
    model.init_weights()
    model = revert_sync_batchnorm(model).to(device).train()
    if 'unfolded' in variant:
        model.neck.pool = partial(pool_reference_pyramid, model.neck)
    if variant == 'ours' and task == 'hsl':  # fill the queue, since DenseCL's starts full
        keys = torch.nn.functional.normalize(torch.randn(2, 65536, 128, device=device), dim=2)
        model.queue.push(keys, keys.new_full((65536, 2), -1).double(), 65536)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    batch_size = batch_size or (2 if cfg.default_scope == 'mmdet' else 16)
    batch, step_seconds = generate_batch(cfg, batch_size), []
    for _ in range(step_count + 1):
        start = time.perf_counter()
        model.train_step(batch, wrapper)['loss'].item()
        step_seconds.append(time.perf_counter() - start)
    if device == 'cuda':
        device_name, peak_bytes = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated()
    else:
        device_name, peak_bytes = 'CPU', resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    settings = f'batch {batch_size}, {getattr(wrapper, "precision", "fp32")}, {device_name}'
    return batch_size / sorted(step_seconds[1:])[step_count // 2], peak_bytes / 2**20, settings


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        'tasks',
        nargs='*',
        default=list(VARIANTS),
        metavar='TASK',
        help=f'any of {", ".join(VARIANTS)} (default: all)',
    )
    parser.add_argument(
        '--batch',
        type=int,
        metavar='N',
        help='batch size (default: 2 for detectors, 16 for pre-training)',
    )
    parser.add_argument(
        '--steps',
        type=int,
        default=3,
        metavar='N',
        help='timed steps, after one warm-up step (default: %(default)s)',
    )
    args = parser.parse_args()
    for task in args.tasks:
        baseline_throughput = None
        for variant in VARIANTS[task]:
            with ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as executor:
                future = executor.submit(benchmark_variant, task, variant, args.batch, args.steps)
                throughput, peak_mb, settings = future.result()
            baseline_throughput = baseline_throughput or throughput
            print(
                f'{task}: {variant}: {throughput:.2f} images/s, '
                f'{throughput / baseline_throughput:.2f}x, {peak_mb:.0f} MB ({settings})',
                flush=True,
            )


if __name__ == '__main__':
    main()
