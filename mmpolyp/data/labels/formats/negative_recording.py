"""A video file without labels, imported as negative frames."""

from pathlib import Path

from mmpolyp.data.labels.records import LabelSet, Sample
from mmpolyp.data.video.reader import Video
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.progress import track_progress

SAMPLING_FPS = 5  # enough to count false alarms; every frame of an hour would fill a disk

ASSUMED_NEGATIVE = Diagnostic(
    'assumed-negative-recording',
    Severity.WARNING,
    'Assumed that these recordings are lesion-free, because they have no labels',
)
DAMAGED_RECORDING = Diagnostic(
    'damaged-recording', Severity.WARNING, 'Read only the decodable frames of damaged recordings'
)


def read_negative_recording(path: Path) -> LabelSet:
    """Return about ``SAMPLING_FPS`` negative samples for each second of a video."""
    video = Video(path)
    label_set = LabelSet(path.parent.resolve().as_posix(), 'a lesion-free recording')
    stride = max(1, int(video.fps / SAMPLING_FPS))
    for frame in track_progress(video, 'Counting frames', video.frame_count):
        if frame.index % stride == 0:
            label_set.samples.append(Sample(path.name, [], video=path.name, frame_id=frame.index))
    label_set.fps[path.name] = video.fps
    label_set.diagnostics.append(ASSUMED_NEGATIVE.with_path(path.name))
    if video.damage:
        label_set.diagnostics.append(DAMAGED_RECORDING.with_path(path.name))
    return label_set
