"""Measure the memory of ``detect`` over a long recording, and the size of its output files.

python benchmarks/long_video.py MODEL normal-colon.mp4 --replay
"""

import argparse
import os
import tempfile
from pathlib import Path

from detect import write_looped_video
from pycocotools.coco import COCO

from mmpolyp import Detector, Video, detect
from mmpolyp.utils.malloc import keep_freed_memory


def read_memory_mb(field):
    """Return ``field`` of /proc/self/status in MB: VmRSS is the current RSS, and VmHWM its peak."""
    lines = Path('/proc/self/status').read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) // 1024


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('model', metavar='MODEL', help='model directory')
    parser.add_argument(
        'video', type=os.path.abspath, metavar='VIDEO', help='video to loop without re-encoding'
    )
    parser.add_argument(
        '--minutes',
        type=float,
        default=60,
        help='length of the looped video (default: %(default)s)',
    )
    parser.add_argument(
        '--replay',
        action='store_true',
        help='run the network on the first loop only and reuse its outputs: several times faster',
    )
    args = parser.parse_args()
    keep_freed_memory()
    detector, video = Detector(args.model), Video(args.video)
    frame_count, loop_length = round(60 * args.minutes * video.fps), video.frame_count
    network, cached_outputs, rss_samples, processed_count = detector.network, [], [], 0

    def predict_and_record(*inputs):
        nonlocal processed_count
        is_first_loop = processed_count < loop_length
        if args.replay and not is_first_loop:
            outputs = cached_outputs[processed_count % loop_length]
        else:
            outputs = network(*inputs)
        if is_first_loop:
            cached_outputs.append(outputs)
        processed_count += 1
        if processed_count % (frame_count // 6) == 0:
            rss_samples.append(read_memory_mb('VmRSS'))
        return outputs

    detector.network = predict_and_record
    with tempfile.TemporaryDirectory() as directory:
        looped_path, output_directory = Path(directory, 'long.mp4'), Path(directory, 'out')
        write_looped_video(args.video, looped_path, frame_count)
        summary = detect(detector, looped_path, output_directory, draw=False)
        print(f'{summary.images:,} frames, {summary.events:,} events')
        print(f'RSS in MB after each sixth: {rss_samples}; peak: {read_memory_mb("VmHWM")}')
        for file_name in 'detections.json', 'review.html':
            print(f'{file_name}: {(output_directory / file_name).stat().st_size / 1e6:.1f} MB')
        box_count = len(COCO(output_directory / 'detections.json').anns)
        print(f'pycocotools reads {box_count:,} boxes')


if __name__ == '__main__':
    main()
