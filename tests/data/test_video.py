import socket
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import recordings
from helpers.recordings import truncate_file, write_test_video
from mmpolyp.data.sources.coco_images import iter_coco_images
from mmpolyp.data.synthetic.scene import SyntheticClip
from mmpolyp.data.video.frame import Frame
from mmpolyp.data.video.reader import Video, read_frames
from mmpolyp.data.video.writer import open_video_writer
from mmpolyp.utils.errors import MMPolypError

IMAGES = [frame.image for frame in SyntheticClip(50, (160, 128))]
VIDEO_FORMATS = [
    ('a.mp4', 'libx264', 'yuv420p'),
    ('a.mov', 'libx264', 'yuv422p10le'),
    ('a.MKV', 'libx264', 'yuv444p'),
    ('a.avi', 'mjpeg', 'yuvj422p'),
    ('b.avi', 'libx264', 'yuv420p'),
    ('c.avi', 'rawvideo', 'bgr24'),
    ('d.avi', 'mpeg4', 'yuv420p'),
    ('a.mpg', 'mpeg2video', 'yuv420p'),
    ('a:é.ts', 'libx264', 'yuv420p'),
]


def compute_mean_error(image, expected):
    return cv2.absdiff(image, expected).mean()


@pytest.mark.parametrize(('name', 'codec', 'pix_fmt'), VIDEO_FORMATS)
def test_decodes_every_frame_with_time_and_colours(tmp_path, name, codec, pix_fmt):
    video = Video(write_test_video(tmp_path / name, IMAGES, codec, pix_fmt))
    frames = list(video)
    assert [frame.index for frame in frames] == list(range(50))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(50) / 25)
    assert compute_mean_error(frames[30].to_bgr(), IMAGES[30]) < 3.5
    assert len(video.sample()) > 4
    assert video.damage is None


@pytest.mark.parametrize('suffix', ['h264', 'm2v'])
def test_raw_stream_has_the_rate_of_its_codec_parameters(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(recordings, 'FPS', 60)
    codec = 'libx264' if suffix == 'h264' else 'mpeg2video'
    video = Video(write_test_video(tmp_path / f'a.{suffix}', IMAGES[:20], codec))
    assert video.fps == 60
    assert [frame.time for frame in video] == pytest.approx(np.arange(20) / 60, abs=1e-5)


@pytest.mark.parametrize('suffix', ['mkv', 'avi', 'ts', 'flv'])
def test_timestamps_override_the_rate_in_the_header(tmp_path, suffix):
    with av.open(tmp_path / f'a.{suffix}', 'w') as container:
        stream = container.add_stream('libx264', 25)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.time_base = 160, 128, Fraction(1, 600)
        for index, image in enumerate(IMAGES[:20]):
            frame = av.VideoFrame.from_ndarray(image, 'bgr24')
            frame.pts, frame.time_base = 10 * index, encoder.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    video = Video(tmp_path / f'a.{suffix}')
    assert video.fps == pytest.approx(60, rel=0.01)
    assert [frame.time for frame in video] == pytest.approx(np.arange(20) / 60, abs=1e-3)


@pytest.mark.parametrize('colorspace', ['ITU601', 'ITU709'])
@pytest.mark.parametrize('color_range', ['MPEG', 'JPEG'])
def test_colorspace_and_range_tags_are_applied(colorspace, color_range):
    image = np.full((32, 32, 3), (40, 90, 220), np.uint8)
    raw = av.video.reformatter.VideoReformatter().reformat(
        av.VideoFrame.from_ndarray(image, 'bgr24'),
        format='yuv420p',
        dst_colorspace=colorspace,
        dst_color_range=color_range,
    )
    assert cv2.absdiff(Frame(0, 0, raw).to_bgr(), image).max() <= 3


@given(st.integers(0, 60), st.integers(0, 50), st.integers(20, 200), st.integers(20, 200))
def test_crop_and_resize_match_pillow(x, y, width, height):
    image = cv2.GaussianBlur(IMAGES[10], None, 3)
    frame = Frame(0, 0, av.VideoFrame.from_ndarray(image, 'bgr24').reformat(format='yuv420p'))
    cropped = Image.fromarray(image[y : y + 77, x : x + 99])
    expected = np.asarray(cropped.resize((width, height), Image.Resampling.BILINEAR))
    assert compute_mean_error(frame.to_bgr((x, y, x + 99, y + 77), (width, height)), expected) < 4


@pytest.mark.parametrize('options', [{}, {'flags': '+ildct+ilme'}])
def test_deinterlaces_with_or_without_interlace_flag(tmp_path, options):
    interlaced = IMAGES[10].copy()
    interlaced[1::2] = np.roll(IMAGES[10], 12, axis=1)[1::2]
    path = write_test_video(tmp_path / 'a.mkv', [interlaced], 'libx264', 'yuv422p', options)
    [(_, pixels)] = read_frames(path, [0])
    assert compute_mean_error(pixels, IMAGES[10]) < 0.45 * compute_mean_error(
        interlaced, IMAGES[10]
    )


def test_progressive_frame_is_not_deinterlaced(tmp_path):
    frame = next(iter(Video(write_test_video(tmp_path / 'a.mp4', IMAGES[:1], pix_fmt='yuv444p'))))
    assert cv2.absdiff(frame.to_bgr(), frame.raw.to_ndarray(format='bgr24')).max() <= 2


def test_writer_preserves_timestamps_in_faststart_h264(tmp_path):
    times = [0, 0.04, 0.05, 1.5, 1.54, 4.0]
    with open_video_writer(tmp_path / 'a.mp4') as write_frame:
        for time in times:
            write_frame(IMAGES[0][:127, :159], time)
    video = Video(tmp_path / 'a.mp4')
    assert [frame.time for frame in video] == pytest.approx(times)
    assert video.damage is None
    with av.open(tmp_path / 'a.mp4') as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.codec.name, decoder.format.name, decoder.width) == ('h264', 'yuv420p', 160)
    data = (tmp_path / 'a.mp4').read_bytes()
    assert data.index(b'moov') < data.index(b'mdat')


def test_writer_creates_no_file_without_frames_or_after_error(tmp_path):
    with open_video_writer(tmp_path / 'a.mp4'):
        pass
    with pytest.raises(KeyError), open_video_writer(tmp_path / 'b.mp4') as write_frame:
        write_frame(IMAGES[0])
        raise KeyError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.avi', 'a.ts'])
def test_truncated_file_yields_partial_frames_and_reports_damage(tmp_path, name):
    truncate_file(write_test_video(tmp_path / name, IMAGES, 'mpeg4', movflags='+faststart'))
    video = Video(tmp_path / name)
    assert 10 < len(list(video)) < 45
    assert 'damaged' in video.damage


def test_decoding_continues_after_corrupt_data(tmp_path):
    path = write_test_video(tmp_path / 'a.mp4', IMAGES, options={'g': '10'})
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 9000] = bytes(9000)
    path.write_bytes(data)
    video = Video(path)
    assert list(video)[-1].time == pytest.approx(49 / 25)
    assert 'damaged' in video.damage


def test_concatenated_streams_have_one_size_and_increasing_times(tmp_path):
    small_images = [image[:64, :96].copy() for image in IMAGES[:9]]
    streams = [
        write_test_video(tmp_path / 'a.ts', images).read_bytes()
        for images in (IMAGES, small_images)
    ]
    (tmp_path / 'b.ts').write_bytes(b''.join(streams))
    frames = list(Video(tmp_path / 'b.ts'))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(59) / 25)
    assert len({frame.to_bgr().shape for frame in frames}) == 1


def test_playlists_are_not_followed(tmp_path):
    write_test_video(tmp_path / 'other.ts', IMAGES[:3])
    with socket.create_server(('127.0.0.1', 0)) as server:
        url = f'http://127.0.0.1:{server.getsockname()[1]}/a.ts'
        playlists = {
            'a.m3u8': f'#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n',
            'a.mp4': 'ffconcat version 1.0\nfile other.ts\n',
        }
        for name, text in playlists.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(MMPolypError, match='not a readable video'):
                Video(tmp_path / name)
        with pytest.raises(MMPolypError, match='no such file'):
            Video(url)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_read_frames_sorts_indices_and_rejects_missing_frame(tmp_path):
    path = write_test_video(tmp_path / 'a.mp4', IMAGES[:10])
    assert [index for index, _ in read_frames(path, [7, 2, 7])] == [2, 7]
    with pytest.raises(MMPolypError, match='no frame 10; the last frame index is 9'):
        list(read_frames(path, [10]))


@pytest.mark.parametrize('is_flipped', [False, True])
@pytest.mark.parametrize('rotation_count', range(4))
def test_frame_applies_pixel_aspect_ratio_rotation_and_flip(tmp_path, rotation_count, is_flipped):
    def set_display_tags(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90 * rotation_count, hflip=is_flipped)

    stored = cv2.resize(IMAGES[10], (120, 128), interpolation=cv2.INTER_AREA)
    expected = np.rot90(IMAGES[10], rotation_count)[:, :: -1 if is_flipped else 1].copy()
    video = Video(write_test_video(tmp_path / 'a.mp4', [stored], configure_stream=set_display_tags))
    [frame] = video
    assert (video.height, video.width) == expected.shape[:2]
    assert compute_mean_error(frame.to_bgr(), expected) < 4
    assert compute_mean_error(frame.to_bgr((12, 20, 100, 70)), expected[20:70, 12:100]) < 4
    assert compute_mean_error(frame.sample_bgr(frame.size), expected) < 5
    assert compute_mean_error(video.sample()[0].to_bgr(), expected) < 4
    stored_size_record = {'file_name': 'a.mp4', 'frame_id': 0, 'width': 120, 'height': 128}
    [(_, pixels)] = iter_coco_images(tmp_path / 'labels.json', [stored_size_record])
    assert pixels.shape == stored.shape


@pytest.mark.parametrize('pix_fmt', ['yuv420p', 'yuv422p10le'])
@pytest.mark.parametrize(('shape', 'colorspace'), [((720, 1280), 'ITU709'), ((576, 720), 'ITU601')])
def test_untagged_colorspace_is_inferred_from_size(shape, colorspace, pix_fmt):
    image = np.full((*shape, 3), (40, 90, 220), np.uint8)
    raw = av.VideoFrame.from_ndarray(image, 'bgr24')
    assert cv2.absdiff(Frame(0, 0, raw).to_bgr(), image).max() <= 3
    raw = raw.reformat(format=pix_fmt, dst_colorspace=colorspace)
    raw.colorspace = 2  # unspecified
    assert cv2.absdiff(Frame(0, 0, raw).to_bgr(), image).max() <= 3


def test_non_utf8_metadata_is_tolerated(tmp_path):
    path = tmp_path / 'a.avi'
    write_test_video(
        path,
        IMAGES[:5],
        'mpeg4',
        configure_stream=lambda stream: stream.metadata.update(title='MXller'),
    )
    assert b'MXller' in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b'MXller', 'Müller'.encode('cp1252')))
    assert len(list(Video(path))) == 5


@pytest.mark.parametrize(
    ('name', 'codec', 'options'),
    [
        ('a.mp4', 'libx264', {'x264-params': 'open-gop=1:bframes=3:b-adapt=0'}),
        ('a.avi', 'libx264', {}),
        ('a.ts', 'libx264', {}),
        ('a.mpg', 'mpeg2video', {'bf': '2'}),
        ('a.h264', 'libx264', {}),
    ],
)
def test_decoding_resumes_from_seek_point_with_identical_frames(tmp_path, name, codec, options):
    video = Video(write_test_video(tmp_path / name, IMAGES, codec, options={'g': '10', **options}))
    frames = list(video)
    assert (
        frames[-1].seek_point.frame_index >= 30 or name == 'a.h264'
    )  # raw H.264 has no timestamps
    for start_index in 0, 9, 10, 27, 49:
        resumed = list(video.iter_frames_from(start_index, frames[start_index].seek_point))
        expected = [(frame.index, frame.time) for frame in frames[start_index:]]
        assert [(frame.index, frame.time) for frame in resumed] == expected
        np.testing.assert_array_equal(resumed[0].to_bgr(), frames[start_index].to_bgr())
        assert video.damage is None


@pytest.mark.parametrize('bit_depth', [10, 12, 16])
@pytest.mark.parametrize(
    ('name', 'codec', 'pix_fmt'),
    [('a.mkv', 'ffv1', 'gbrp16le'), ('a.mov', 'png', 'rgb48be'), ('a.avi', 'ffv1', 'gray16le')],
)
def test_16_bit_video_is_scaled_from_effective_bit_depth(tmp_path, name, codec, pix_fmt, bit_depth):
    images = [IMAGES[0][:64, :70] // 32, *(image[:64, :70] for image in IMAGES[1:6])]
    if 'gray' in pix_fmt:
        images = [image[..., [2, 2, 2]] for image in images]
    with av.open(str(tmp_path / name), 'w') as container:
        stream = container.add_stream(codec, 25, width=70, height=64, pix_fmt=pix_fmt)
        for image in images:
            rgb_16_bit = image[..., ::-1].astype(np.uint16) << (bit_depth - 8)
            samples = rgb_16_bit[..., 0].copy() if 'gray' in pix_fmt else rgb_16_bit
            container.mux(stream.encode(av.VideoFrame.from_ndarray(samples, pix_fmt)))
        container.mux(stream.encode(None))
    for frame, image in zip(Video(tmp_path / name), images, strict=True):
        assert compute_mean_error(frame.to_bgr(), image) < 2
