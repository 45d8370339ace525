"""Time every feature through every interface, on synthetic clips and on ten times as many.

    python benchmarks/everything.py [--peers]

``fit`` and ``compare`` are excluded: they consist of these steps, and run for their time budget.
"""

import argparse
import tempfile
from pathlib import Path

from timing import time_process

ROOT = Path(__file__).parents[1]
WRITE_CLIPS_SCRIPT = """
import sys
from mmpolyp import write_clips
write_clips(sys.argv[1] + '/labelled', int(sys.argv[2]), 100, (560, 480), jpeg=True, every=4)
write_clips(sys.argv[1] + '/videos', int(sys.argv[2]), 100, (560, 480), seed=1)
"""
DETECTOR_SCRIPT = """
import sys, pathlib, mmpolyp
detector = mmpolyp.Detector(sys.argv[1])
for path in pathlib.Path(sys.argv[2]).rglob('*.jpg'):
    detector(path)
"""


def build_commands(directory: Path) -> dict[str, list]:
    """Return the interpreter arguments of each step, in dependency order."""
    images, videos = directory / 'labelled', directory / 'videos'
    labels, pool, model = directory / 'labels', directory / 'pool', directory / 'model'
    gt_path, detections = videos / 'labels.json', directory / 'detections'
    fpsiam_run, detector_run = directory / 'fpsiam', directory / 'detector'
    checkpoint, image = detector_run / 'epoch_1.pth', min(images.rglob('*.jpg'))
    detections_path, gradcam_path = detections / 'detections.json', directory / 'cam.jpg'
    one_epoch = ['--cfg-options', 'train_cfg.max_epochs=1', 'model.backbone.init_cfg=None']
    pretrain = [
        *one_epoch,
        f'train_dataloader.dataset.data_root={pool}',
        'train_dataloader.batch_size=8',
    ]
    finetune = [*one_epoch, f'labelled={labels}']
    ppg = [*finetune, 'default_hooks.ppg.type=PPGHook', f'default_hooks.ppg.unlabelled={pool}']
    config = ROOT / 'configs/realtime_n.py'
    train_tool, test_tool = ROOT / 'tools/train.py', ROOT / 'tools/test.py'
    cli = ['-m', 'mmpolyp']
    return {
        '--help': [*cli, '--help'],
        'import': [*cli, 'import', images, '--out', labels],
        'frames': [*cli, 'frames', videos, '--out', pool],
        'train, FPSiam': [*cli, 'train', 'short/fpsiam', '--work-dir', fpsiam_run, *pretrain],
        'convert': [*cli, 'convert', fpsiam_run / 'epoch_1.pth', directory / 'backbone.pth'],
        'tools/train.py': [train_tool, config, '--work-dir', detector_run, *finetune],
        'train, PPG': [*cli, 'train', config, '--work-dir', directory / 'ppg', *ppg],
        'tools/test.py': [test_tool, config, checkpoint, '--work-dir', directory, *finetune],
        'export': [*cli, 'export', checkpoint, '--val', labels / 'val.json', '--out', model],
        'detect': [*cli, 'detect', model, videos, '--out', directory / 'drawn'],
        'detect --no-draw': [*cli, 'detect', model, gt_path, '--out', detections, '--no-draw'],
        'mmpolyp.Detector': ['-c', DETECTOR_SCRIPT, model, images],
        'evaluate': [*cli, 'evaluate', gt_path, detections_path, '--out', directory / 'report'],
        'calibrate': [*cli, 'calibrate', model, videos, '--out', directory / 'calibrated'],
        'suggest': [*cli, 'suggest', model, pool, '--out', directory / 'suggestions'],
        'gradcam': [*cli, 'gradcam', image, '--checkpoints', checkpoint, '--out', gradcam_path],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        '--clips',
        type=int,
        default=4,
        help='number of 100-frame clips in the smaller dataset (default: %(default)s)',
    )
    parser.add_argument(
        '--peers',
        action='store_true',
        help='also run views.py and training.py, which compare with the stock stack',
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directories = {
            clip_count: Path(temporary_directory, str(clip_count))
            for clip_count in (args.clips, 10 * args.clips)
        }
        for clip_count, directory in directories.items():
            time_process('-c', WRITE_CLIPS_SCRIPT, directory, clip_count)
        print(' ' * 18 + ''.join(f'{clip_count:12} clips' for clip_count in directories))
        small_commands, large_commands = map(build_commands, directories.values())
        for name in small_commands:
            small_result = time_process(*small_commands[name])
            large_result = time_process(*large_commands[name])
            print(f'{name:18}{small_result}{large_result}', flush=True)
        if args.peers:
            image_directory = directories[args.clips] / 'labelled'
            print(time_process(ROOT / 'benchmarks/views.py', image_directory).output)
            print(time_process(ROOT / 'benchmarks/training.py').output)


if __name__ == '__main__':
    main()
