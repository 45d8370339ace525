"""Time ``mmpolyp frames`` against decoding only, or count the lesions that curation keeps.

    python benchmarks/frames.py speed RECORDING [--enlarge FRAMES]
    python benchmarks/frames.py lesions clips/labels.json

The documented speed is for an LDPolypVideo clip with ``--enlarge 1500``.
"""

import argparse
import csv
import itertools
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np
from timing import time_process

from mmpolyp import Video, find_picture, make_pool
from mmpolyp.structures.coco import load_coco

DECODE_SCRIPT = """import sys, av
with av.open(sys.argv[1]) as container:
    container.streams.video[0].thread_type = 'AUTO'
    for frame in container.decode(video=0): pass
"""


def write_1080p_video(clip_path: Path, output_path: Path, frame_count: int) -> None:
    """Loop ``clip_path`` forwards and backwards, with a side panel, at 1080p and 10 Mbit/s."""
    images = [frame.to_bgr() for frame in itertools.islice(Video(clip_path), 100)]
    noise = np.random.default_rng(0).integers(0, 6, (7, 1080, 1260, 3), np.uint8)
    full_frame = np.zeros((1080, 1920, 3), np.uint8)
    cv2.putText(full_frame, 'PATIENT 0000', (40, 200), 0, 1.5, (255, 255, 255), 3)
    with av.open(output_path, 'w') as container:
        stream = container.add_stream('libx264', 25, {'preset': 'superfast', 'g': '50'})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.bit_rate = 1920, 1080, 10_000_000
        for index, image in zip(range(frame_count), itertools.cycle(images + images[::-1])):
            full_frame[:, 660:] = cv2.subtract(cv2.resize(image, (1260, 1080)), noise[index % 7])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(full_frame, 'bgr24')))
        container.mux(stream.encode(None))


def benchmark_speed(video_path: Path, pool_directory: Path) -> None:
    """Time ``mmpolyp frames`` and ``FieldOfView.crop``, each against a PyAV baseline."""
    video = Video(video_path)
    frame_count = video.frame_count or sum(1 for _ in video)
    print(f'{frame_count} frames of {video.width}x{video.height}; the faster of two runs')
    frames_arguments = 'frames', video_path, '--out', pool_directory, '--overwrite'
    commands = {
        'decoding only (PyAV)': ('-c', DECODE_SCRIPT, video_path),
        'mmpolyp frames': ('-m', 'mmpolyp', *frames_arguments),
    }
    rounds = [[time_process(*command) for command in commands.values()] for _ in range(2)]
    fastest_results = [min(results) for results in zip(*rounds, strict=True)]
    baseline = fastest_results[0]
    for name, (seconds, cpu_seconds, peak_rss_mb, _) in zip(commands, fastest_results, strict=True):
        print(
            f'{name:24}{frame_count / seconds:4.0f} frames/s ({baseline.seconds / seconds:4.0%}) '
            f'{cpu_seconds:5.1f} CPU s ({baseline.cpu_seconds / cpu_seconds:4.0%}) '
            f'{peak_rss_mb:4.0f} MB'
        )
    fov = find_picture(video)
    frames = list(itertools.islice(video, 50))
    x1, y1, x2, y2 = fov.box
    for name, crop_frame in {
        'PyAV to BGR, then OpenCV': lambda frame: cv2.resize(
            frame.raw.to_ndarray(format='bgr24')[y1:y2, x1:x2],
            (320, 320),
            interpolation=cv2.INTER_AREA,
        ),
        'FieldOfView.crop': lambda frame: fov.crop(frame, (320, 320)),
    }.items():
        start = time.perf_counter()
        for frame in frames:
            crop_frame(frame)
        ms_per_frame = (time.perf_counter() - start) / len(frames) * 1e3
        print(f'crop to 320x320: {name:26}{ms_per_frame:.1f} ms')


def count_kept_lesions(gt_path: Path, pool_directory: Path) -> None:
    """Print the number of lesions with at least one frame in the pool.

    Without ``instance_id``, all boxes of a video count as one lesion.
    """
    coco = load_coco(gt_path)
    summary = make_pool(gt_path.parent, pool_directory)
    with open(pool_directory / 'manifest.csv', encoding='utf-8-sig') as file:
        kept_frames = {(row['video'], int(row['frame'])) for row in csv.DictReader(file)}
    frames_by_id = {
        image['id']: (image['file_name'], image['frame_id']) for image in coco['images']
    }
    frames_by_lesion = defaultdict(set)
    for annotation in coco['annotations']:
        video_name, frame_id = frames_by_id[annotation['image_id']]
        frames_by_lesion[video_name, annotation.get('instance_id')].add((video_name, frame_id))
    dropped_lengths = [
        len(frames) for frames in frames_by_lesion.values() if not frames & kept_frames
    ]
    lesion_count = len(frames_by_lesion)
    print(f'kept {summary["kept"]} of {summary["read"]} frames')
    print(f'{lesion_count - len(dropped_lengths)} of {lesion_count} lesions are in a kept frame')
    print(f'frame counts of the dropped lesions: {dropped_lengths}')


def main() -> None:
    benchmarks = {'speed': benchmark_speed, 'lesions': count_kept_lesions}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument('benchmark', choices=benchmarks, help='benchmark to run')
    parser.add_argument(
        'path',
        type=Path,
        metavar='PATH',
        help="for speed, a video; for lesions, a COCO file in the videos' directory",
    )
    parser.add_argument(
        '--enlarge',
        type=int,
        metavar='FRAMES',
        help='for speed, first loop the video to this length, with a side panel, at 1080p',
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        input_path = args.path
        if args.enlarge:
            input_path = Path(directory, '1080p.mp4')
            # In a separate process, because a child inherits its parent's peak RSS.
            with ProcessPoolExecutor(1) as executor:
                executor.submit(write_1080p_video, args.path, input_path, args.enlarge).result()
        benchmarks[args.benchmark](input_path, Path(directory, 'pool'))


if __name__ == '__main__':
    main()
