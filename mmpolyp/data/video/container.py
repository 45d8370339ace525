"""Demuxing and decoding a video file with PyAV (FFmpeg), whose slow import is deferred."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import mean, median
from typing import TYPE_CHECKING, Any

from mmpolyp.data.io.bit_depth import BIT_DEPTH_SAMPLE_COUNT, MAX_BIT_DEPTH, infer_bit_depth
from mmpolyp.data.io.dicom import DicomHeader, EmbeddedVideoStream
from mmpolyp.data.video.damage import CORRUPT_FRAMES, TRUNCATED_RECORDING
from mmpolyp.data.video.frame import DEFAULT_FPS, Frame, SeekPoint
from mmpolyp.data.video.geometry import DisplayGeometry
from mmpolyp.data.video.high_bit_depth import find_max_sample, is_16_bit, scale_to_16_bits
from mmpolyp.structures.diagnostics import Diagnostic
from mmpolyp.utils.errors import MMPolypError

if TYPE_CHECKING:
    from av import Packet, VideoFrame

MAX_SCANNED_FRAME_COUNT = 300  # decoded from the start, where seeking finds too few key frames
_DURATION_TOLERANCE_SECONDS = 0.25  # a stream that ends further from its duration is truncated
_FPS_PACKET_COUNT = 16  # from whose timestamps the frame rate is measured
_FPS_TOLERANCE = 0.01  # relative; covers timestamps that are rounded to milliseconds
_MAX_INTERVAL_TO_MEDIAN_RATIO = 4  # a longer interval between frames is a pause
_FIELD_ORDER_PROGRESSIVE = 1  # in FFmpeg's AVFieldOrder, where higher values are interlaced
# FFmpeg detects the format by content, so a playlist named x.mp4 would make it fetch any URL or
# file that the playlist lists. Only self-contained formats are allowed.
_CONTAINER_OPTIONS = {
    'format_whitelist': 'mov,avi,matroska,asf,mxf,flv,ogg,dv,mpeg,mpegts,'
    'mpegvideo,m4v,h264,hevc,mjpeg,yuv4mpegpipe',
    'protocol_whitelist': 'file',
}


class ContainerReader:
    """The backend of ``Video`` for a video file, or for a stream that is embedded in DICOM.

    ``Video`` documents the attributes.
    """

    def __init__(self, path: Path, thread_count: int, dicom_header: DicomHeader | None) -> None:
        self.path, self._thread_count, self._is_dicom = path, thread_count, bool(dicom_header)
        self.damage: Diagnostic | None = None
        with self._open_stream() as (container, stream):
            decoder = stream.codec_context
            self._stored_size = decoder.width, decoder.height
            self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 0) or 1
            self.fps = _measure_fps(container, stream, dicom_header.fps if dicom_header else None)
            self._is_16_bit = bool(decoder.format) and is_16_bit(decoder.format)
            self.duration = _get_declared_duration(container, stream)
            # AVI counts the empty chunks between frames too.
            exact_count = 0 if container.format.name == 'avi' else stream.frames
            self.frame_count = exact_count or round((self.duration or 0) * self.fps) or None

    def iter_frames(self, start: SeekPoint) -> Iterator[Frame]:
        """Yield every frame from ``start`` on. The preceding packets are demuxed, but not decoded.

        Raises:
            MMPolypError: If no frame can be decoded.
        """
        self.damage = None
        last_seek_point, index, time = start, start.frame_index, start.time
        previous_timestamp, geometry = None, None
        key_packet_indices: dict[int, int] = {}  # of the key frames in the decoder, by timestamp

        def iter_packets() -> Iterator['Packet']:
            packets = enumerate(container.demux(stream))
            for packet_index, packet in islice(packets, start.packet_index, None):
                if packet.is_keyframe and packet.pts is not None:
                    key_packet_indices[packet.pts] = packet_index
                yield packet

        with self._open_stream() as (container, stream):
            for raw in self._decode_packets(iter_packets(), stream):
                key_packet_index = key_packet_indices.pop(raw.pts, None)  # type: ignore[arg-type]
                # AVI stores only decoding timestamps.
                timestamp = raw.dts if container.format.name == 'avi' else raw.pts
                if index == start.frame_index:
                    if start.packet_index and key_packet_index != start.packet_index:
                        continue  # an open GOP: stored after the key frame, but shown before it
                elif (
                    timestamp is not None
                    and previous_timestamp is not None
                    and timestamp > previous_timestamp
                ):
                    time += float((timestamp - previous_timestamp) * stream.time_base)
                else:  # timestamps are missing, or restart where recordings were concatenated
                    time += 1 / self.fps
                if key_packet_index is not None:
                    last_seek_point = SeekPoint(key_packet_index, index, time)
                geometry = geometry or DisplayGeometry.from_frame(raw, self._pixel_aspect_ratio)
                scaled = scale_to_16_bits(raw, self._bit_depth)
                yield Frame(index, round(time, 6), scaled, geometry, last_seek_point)
                previous_timestamp, index = timestamp, index + 1
            if index == start.frame_index:
                raise MMPolypError(f'{self.path}: no frame can be decoded')
            end_time = time + max(float((raw.duration or 0) * stream.time_base), 1 / self.fps)
            if (
                self.duration
                and index != stream.frames
                and end_time < self.duration - _DURATION_TOLERANCE_SECONDS
            ):
                detail = f'decoded {end_time:.1f} of {self.duration:.1f} seconds'
                self.damage = TRUNCATED_RECORDING.with_path(str(self.path), detail)

    def list_seek_points(self) -> list[SeekPoint]:
        """Estimate the key frames' seek points from the packets, without decoding."""
        import av

        points, previous_timestamp = [SeekPoint()], None
        with self._open_stream() as (container, stream), suppress(av.FFmpegError):
            for index, packet in enumerate(container.demux(stream)):
                if not packet.is_keyframe or packet.pts is None:
                    continue
                seconds = (index - points[-1].packet_index) / self.fps
                if previous_timestamp is not None and packet.pts > previous_timestamp:
                    seconds = float((packet.pts - previous_timestamp) * stream.time_base)
                if index:
                    points.append(SeekPoint(index, index, points[-1].time + seconds))
                previous_timestamp = packet.pts
        return points

    def sample_key_frames(self, fractions: Iterable[float]) -> list[Frame]:
        """Return the distinct key frames near ``fractions`` of the duration. Their index is -1."""
        key_frames = self._decode_key_frames(fractions)
        if not key_frames:
            return []
        geometry = DisplayGeometry.from_frame(key_frames[-1], self._pixel_aspect_ratio)
        return [
            Frame(-1, raw.time or 0.0, scale_to_16_bits(raw, self._bit_depth), geometry)
            for raw in key_frames
        ]

    @cached_property
    def _bit_depth(self) -> int:
        """The effective depth of a 16-bit format. For any other it is 16: no scaling."""
        if not self._is_16_bit:
            return MAX_BIT_DEPTH
        fractions = (index / BIT_DEPTH_SAMPLE_COUNT for index in range(BIT_DEPTH_SAMPLE_COUNT))
        key_frames = self._decode_key_frames(fractions)
        if len(key_frames) > BIT_DEPTH_SAMPLE_COUNT // 2:
            return infer_bit_depth(max(map(find_max_sample, key_frames)))
        with self._open_stream() as (container, stream):  # a short clip, or an unseekable one
            frames = self._decode_packets(container.demux(stream), stream)
            samples = chain(key_frames, islice(frames, MAX_SCANNED_FRAME_COUNT))
            return infer_bit_depth(max(map(find_max_sample, samples), default=0))

    def _decode_key_frames(self, fractions: Iterable[float]) -> list['VideoFrame']:
        import av

        frames_by_timestamp: dict[int | None, VideoFrame] = {}
        with self._open_stream() as (container, stream):
            # Frame threading would decode several frames after each seek.
            stream.codec_context.thread_type = 'SLICE'
            for fraction in fractions if self.duration else ():
                offset = fraction * (self.duration or 0) / stream.time_base
                with suppress(av.FFmpegError, StopIteration):
                    container.seek((stream.start_time or 0) + int(offset), stream=stream)
                    packets = container.demux(stream)
                    first_packet = next(packets)
                    if first_packet.pts not in frames_by_timestamp:
                        raw = next(self._decode_packets(chain([first_packet], packets), stream))
                        frames_by_timestamp[raw.pts] = raw
        return list(frames_by_timestamp.values())

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        """Yield PyAV's container and its best video stream."""
        import av

        # Metadata may be in any encoding. PyAV 19 tolerates that, and no longer has this option.
        options: dict[str, Any] = {'metadata_errors': 'replace'} if av.__version__ < '19' else {}
        with ExitStack() as stack:
            file: Any = f'file:{self.path}'
            if self._is_dicom:
                file = stack.enter_context(EmbeddedVideoStream(self.path))
            try:
                container = av.open(file, container_options=_CONTAINER_OPTIONS, **options)
            except av.FFmpegError as error:
                raise MMPolypError(
                    f'{self.path}: not a readable video, or truncated before its index was written '
                    f'({error.strerror})'
                ) from None
            stream = stack.enter_context(container).streams.best('video')
            if not isinstance(stream, av.VideoStream) or not (
                stream.codec_context and stream.codec_context.width
            ):
                raise MMPolypError(f'{self.path}: has no readable video stream')
            stream.codec_context.thread_type = 'AUTO'
            stream.codec_context.thread_count = self._thread_count
            yield container, stream

    def _decode_packets(self, packets: Iterable['Packet'], stream: Any) -> Iterator['VideoFrame']:
        """Yield the decodable frames. An error sets ``damage``, and is not raised."""
        import av

        corruption = CORRUPT_FRAMES._replace(path=str(self.path))
        try:
            for packet in packets:
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError:
                    frames, self.damage = [], corruption
                if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
                    self.damage = corruption
                for frame in frames:
                    # A stream may change its resolution, but labels and crops assume one size.
                    has_other_size = (frame.width, frame.height) != self._stored_size
                    yield frame.reformat(*self._stored_size) if has_other_size else frame
        except av.FFmpegError:
            self.damage = corruption
            with suppress(av.FFmpegError):
                yield from stream.decode(None)  # flush the decoder


def _measure_fps(container: Any, stream: Any, dicom_fps: float | None) -> float:
    """Return the frame rate that the timestamps give, since a header may state any rate."""
    import av

    if 'mov' in container.format.name and stream.frames and stream.average_rate:
        return float(stream.average_rate)  # FFmpeg derives it from all timestamps in the index
    timestamps = []
    # An interlaced stream may have a packet for each field.
    if getattr(stream.codec_context, 'field_order', 0) <= _FIELD_ORDER_PROGRESSIVE:
        with suppress(av.FFmpegError):
            packets = islice(container.demux(stream), _FPS_PACKET_COUNT)
            timestamps = [(i, packet.dts) for i, packet in enumerate(packets)]
    pairs = pairwise(pair for pair in timestamps if pair[1] is not None)
    intervals = [(end - start) / (j - i) for (i, start), (j, end) in pairs if end > start]
    if not intervals:  # a raw stream, whose codec parameters may state the rate
        coded_fps = stream.codec_context.framerate and stream.guessed_rate
        return float(coded_fps or dicom_fps or stream.guessed_rate or DEFAULT_FPS)
    max_interval = _MAX_INTERVAL_TO_MEDIAN_RATIO * median(intervals)
    fps = 1 / (mean(value for value in intervals if value <= max_interval) * stream.time_base)
    exact_rates = filter(None, (stream.average_rate, stream.guessed_rate))
    return float(next((rate for rate in exact_rates if abs(rate / fps - 1) < _FPS_TOLERANCE), fps))


def _get_declared_duration(container: Any, stream: Any) -> float | None:
    """Return the duration in seconds that the file's metadata declares, if any."""
    # FFmpeg shortens the duration of a truncated AVI, but not its frame count.
    if container.format.name == 'avi' and stream.frames:
        return float(stream.frames * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    # Matroska has a tag for each stream. The container's duration may be that of a longer audio.
    with suppress(KeyError, ValueError):
        hours, minutes, seconds = map(float, stream.metadata['DURATION'].split(':'))
        start_seconds = float((stream.start_time or 0) * stream.time_base)
        return 3600 * hours + 60 * minutes + seconds - start_seconds
    return container.duration / 1e6 if container.duration else None  # from microseconds
