"""Time ``train``, ``convert`` and ``gradcam`` on minimal data, at HEAD and at a previous commit.

    python benchmarks/startup.py [--against COMMIT] [--repeats N]

``train`` runs one step of ``realtime_n`` and saves a checkpoint.
"""

import argparse
import compileall
import os
import subprocess
import tempfile
from pathlib import Path

from timing import time_process

from mmpolyp import write_clips

ROOT = Path(__file__).resolve().parents[1]
# mmengine calls pkgutil.find_loader, which Python 3.14 removed and release 0.1.0 does not patch in.
FIND_LOADER_PATCH = "import pkgutil; vars(pkgutil).setdefault('find_loader', lambda name: None)\n"


def prepare_commands(directory: Path) -> dict[str, list]:
    """Write the input data to ``directory``, and return the arguments of each command.

    The config and checkpoint paths are relative, so each commit uses its own files.
    """
    gt_path = write_clips(directory / 'clips', 1, 20, (96, 96), jpeg=True, every=10)
    checkpoint, image = 'run/epoch_1.pth', min(gt_path.parent.rglob('*.jpg'))
    options = [f'train_dataloader.dataset.ann_file={gt_path}', 'train_cfg.max_epochs=1']
    options += ['model.backbone.init_cfg=None']
    config = 'configs/realtime_n.py'
    return {
        'train': [config, '--work-dir', 'run', '--no-validate', '--cfg-options', *options],
        'convert': [checkpoint, directory / 'backbone.pth'],
        'gradcam': [image, '--checkpoints', checkpoint, '--out', directory / 'cam.jpg'],
    }


def export_package(commit: str, output_directory: Path) -> Path:
    """Extract the package at ``commit`` to ``output_directory``, byte-compiled as by pip."""
    output_directory.mkdir()
    archive = subprocess.check_output(['git', 'archive', commit, 'mmpolyp', 'configs'], cwd=ROOT)
    subprocess.run(['tar', '-x', '-C', output_directory], input=archive, check=True)
    with open(output_directory / 'mmpolyp/__init__.py', 'a') as init_file:
        init_file.write(FIND_LOADER_PATCH)
    compileall.compile_dir(output_directory, quiet=1)
    return output_directory


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        '--against',
        default='d75bd95',
        metavar='COMMIT',
        help='baseline commit (default: %(default)s, release 0.1.0)',
    )
    parser.add_argument(
        '--repeats',
        type=int,
        default=2,
        metavar='N',
        help='runs of each command; the minimum time is reported (default: %(default)s)',
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        package_roots = {
            commit: export_package(commit, directory / commit) for commit in (args.against, 'HEAD')
        }
        for name, arguments in prepare_commands(directory).items():
            results_by_commit = {commit: [] for commit in package_roots}
            for commit in [*package_roots] * args.repeats:
                os.chdir(package_roots[commit])  # -m puts the working directory first in sys.path
                result = time_process('-m', 'mmpolyp', name, *arguments, '--overwrite')
                results_by_commit[commit].append(result)
            for commit, results in results_by_commit.items():
                seconds = min(result.seconds for result in results)
                cpu_seconds = min(result.cpu_seconds for result in results)
                print(f'{name:8} {commit:8} {seconds:5.1f} s, {cpu_seconds:5.1f} CPU s', flush=True)
        os.chdir(ROOT)


if __name__ == '__main__':
    main()
