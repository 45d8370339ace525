"""Reading a multi-frame DICOM file, which stores a recording as a series of images."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from mmpolyp.data.io.dicom import DicomHeader, iter_dicom_images
from mmpolyp.data.video.damage import TRUNCATED_RECORDING
from mmpolyp.data.video.frame import DEFAULT_FPS, Frame, SeekPoint
from mmpolyp.data.video.geometry import DisplayGeometry
from mmpolyp.structures.diagnostics import Diagnostic
from mmpolyp.utils.errors import MMPolypError


class DicomSeriesReader:
    """The backend of ``Video`` for multi-frame DICOM, with the interface of ``ContainerReader``.

    Every image is a key frame.
    """

    def __init__(self, path: Path, header: DicomHeader) -> None:
        self.path, self.frame_count = path, header.frame_count
        self.fps = float(header.fps or DEFAULT_FPS)
        self.duration = self.frame_count / self.fps
        self.damage: Diagnostic | None = None
        self._frame_times = header.frame_times
        self._geometry = DisplayGeometry(pixel_aspect_ratio=header.pixel_aspect_ratio)

    def iter_frames(self, start: SeekPoint) -> Iterator[Frame]:
        """Yield the frames from ``start`` on, and stop at the first damaged one.

        Raises:
            MMPolypError: If the file's first frame cannot be decoded.
        """
        self.damage, next_index = None, start.frame_index
        try:
            for frame in self._decode_frames(range(start.frame_index, self.frame_count)):
                yield frame
                next_index += 1
        except MMPolypError:
            if not next_index:
                raise
            detail = f'decoded {next_index:,} of {self.frame_count:,} frames'
            self.damage = TRUNCATED_RECORDING.with_path(str(self.path), detail)

    def sample_key_frames(self, fractions: Iterable[float]) -> list[Frame]:
        """Return the distinct frames at ``fractions`` of the duration; ``[]`` if one is damaged."""
        indices = sorted({int(fraction * self.frame_count) for fraction in fractions})
        with suppress(MMPolypError):
            return list(self._decode_frames(indices))
        return []

    def _decode_frames(self, indices: Sequence[int]) -> Iterator[Frame]:
        import av

        for index, image in zip(indices, iter_dicom_images(self.path, indices), strict=False):
            time = round(self._frame_times[index] if self._frame_times else index / self.fps, 6)
            raw = av.VideoFrame.from_ndarray(image, 'bgr24').reformat(
                format='yuv444p', dst_colorspace='ITU601'
            )
            yield Frame(index, time, raw, self._geometry, SeekPoint(index, index, time))
