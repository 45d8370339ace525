"""Measure the probe AP of each pre-training method, and the AP after fine-tuning on few labels.

    python benchmarks/pretraining.py POOL kvasir-train-80.json OUT \\
        kvasir-test.json polypgen-test.json

Each row is pre-trained once, and fine-tuned with every seed. A control row adds the pre-training's
steps to fine-tuning instead. Repeat the command to resume.
"""

import argparse
from pathlib import Path
from statistics import mean

from mmengine.config import Config

import mmpolyp.plugin  # noqa: F401  before mmdet, which needs its patches
from mmpolyp.checkpoints.contents import get_normalisation
from mmpolyp.plugin.probe.dataset import ProbeDataset
from mmpolyp.training import configs, jobs, runner
from mmpolyp.training.fit.detector_configs import build_model

# Each row has the initial weights, followed by the pre-training method.
ROWS = {
    'random': ('random',),
    'random_control': ('random',),
    'random_fpsiam': ('random', 'fpsiam'),
    'random_hsl': ('random', 'hsl'),
    'imagenet': ('imagenet',),
    'imagenet_control': ('imagenet',),
    'imagenet_fpsiam': ('imagenet', 'fpsiam'),
    'imagenet_hsl': ('imagenet', 'hsl'),
    'imagenet_distil': ('imagenet', 'distil'),
}
PRETRAINING_EPOCHS, FINETUNING_EPOCHS, STEPS_PER_EPOCH = 10, 2, 500


def prepare_detector_config(
    row: tuple[str, ...], args: argparse.Namespace, seed: int = 0
) -> Config:
    """Run the pre-training of ``row``, and return the fine-tuning config that loads its weights."""
    options = {'train_dataloader.dataset.ann_file': str(args.labelled), 'randomness.seed': seed}
    cfg = configs.load_config('realtime_n', options)
    runner.remove_loops(cfg, 'val')
    configs.set_training_length(cfg, FINETUNING_EPOCHS, STEPS_PER_EPOCH)
    if row[0] == 'random':
        configs.set_backbone_weights(cfg, None)
    if len(row) > 1:
        configs.set_backbone_weights(cfg, run_pretraining(row, args))
    return cfg


def run_pretraining(row: tuple[str, ...], args: argparse.Namespace) -> Path:
    """Run or resume the methods of ``row``, and return the path of the backbone weights."""
    detector_cfg = prepare_detector_config(row[:-1], args)
    cfg = configs.load_pretraining_config(detector_cfg, f'short/{row[-1]}', args.pool)
    configs.set_training_length(cfg, PRETRAINING_EPOCHS, STEPS_PER_EPOCH)
    return jobs.ensure_backbone_file(
        jobs.train_or_resume(args.out / 'pretraining' / '_'.join(row), cfg)
    )


def compute_probe_ap(cfg: Config, dataset: ProbeDataset) -> float:
    """Return the probe AP, from 0 to 100, of the backbone that ``cfg`` starts from."""
    backbone = build_model(cfg).backbone
    backbone.init_weights()
    return 100 * dataset.evaluate_backbone(backbone, get_normalisation(cfg.pixels))


def resolve_path(text: str) -> Path:
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, help_text in {
        'pool': 'unlabelled images for pre-training',
        'labelled': 'COCO file for fine-tuning and the probe',
        'out': 'output directory',
    }.items():
        parser.add_argument(name, type=resolve_path, metavar=name.upper(), help=help_text)
    parser.add_argument(
        'test_paths', nargs='+', type=resolve_path, metavar='TEST', help='COCO file of a test set'
    )
    parser.add_argument(
        '--rows',
        nargs='+',
        choices=ROWS,
        default=list(ROWS),
        metavar='ROW',
        help='any of %(choices)s (default: all)',
    )
    parser.add_argument(
        '--seeds',
        type=int,
        default=3,
        metavar='N',
        help='fine-tuning runs per row (default: %(default)s)',
    )
    args = parser.parse_args()
    probe_dataset = ProbeDataset(str(args.labelled), max_image_count=100, size=224)
    print('| pre-training | probe |', ' | '.join(path.stem for path in args.test_paths), '|')
    for name in args.rows:
        aps_by_path: dict[Path, list[float]] = {path: [] for path in args.test_paths}
        for seed in range(args.seeds):
            cfg = prepare_detector_config(ROWS[name], args, seed)
            if name.endswith('control'):
                cfg.train_cfg.max_epochs += PRETRAINING_EPOCHS
            checkpoint = jobs.train_or_resume(args.out / name / f'seed{seed}', cfg)
            for path in args.test_paths:
                metrics, _ = jobs.evaluate_checkpoint(cfg, checkpoint, path)
                aps_by_path[path].append(100 * metrics['AP'])
        cells = (
            f'{mean(aps):.1f} ± {(max(aps) - min(aps)) / 2:.1f}' for aps in aps_by_path.values()
        )
        probe_ap = compute_probe_ap(cfg, probe_dataset)
        print(f'| {name} | {probe_ap:.1f} |', ' | '.join(cells), '|', flush=True)


if __name__ == '__main__':
    main()
