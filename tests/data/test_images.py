import struct

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mmpolyp.data.io.directories import find_files
from mmpolyp.data.io.images import read_image, read_image_size, write_image
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.visualization.drawing import GT_COLOUR, draw_boxes, make_contact_sheet

RGB_IMAGE = np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)


def test_colour_tiff_tagged_as_greyscale_is_read_in_colour(tmp_path):
    path = tmp_path / 'cvc.tif'
    Image.fromarray(RGB_IMAGE).save(path)
    photometric_tag = struct.pack('<HHI', 262, 3, 1)
    assert photometric_tag + b'\2' in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(photometric_tag + b'\2', photometric_tag + b'\1'))
    np.testing.assert_array_equal(read_image(path), RGB_IMAGE[..., ::-1])
    assert read_image_size(path) == (20, 12)


@pytest.mark.parametrize('suffix', ['.png', '.TIF'])
@pytest.mark.parametrize(
    'stored, expected',
    [
        (RGB_IMAGE[..., 0], RGB_IMAGE[..., [0, 0, 0]]),
        (RGB_IMAGE[..., 0].astype(np.uint16) * 257, RGB_IMAGE[..., [0, 0, 0]]),
        (np.dstack([RGB_IMAGE, np.full((12, 20), 255, np.uint8)]), RGB_IMAGE[..., ::-1]),
    ],
    ids=['grey', '16-bit', 'alpha'],
)
def test_read_image_converts_to_8_bit_bgr(tmp_path, stored, expected, suffix):
    path = tmp_path / f'息肉 é{suffix}'
    Image.fromarray(stored).save(path)
    np.testing.assert_array_equal(read_image(path), expected)


@pytest.mark.parametrize('suffix', ['.jpg', '.png', '.tif', '.webp'])
@pytest.mark.parametrize('orientation', [1, 3, 6, 7])
def test_exif_orientation_is_applied_to_pixels_and_size(tmp_path, suffix, orientation):
    path, exif = tmp_path / f'a{suffix}', Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB_IMAGE).save(path, exif=exif, lossless=True)
    with Image.open(path) as image:
        expected = ImageOps.exif_transpose(image)
    assert read_image_size(path) == expected.size
    np.testing.assert_allclose(read_image(path)[..., ::-1], np.asarray(expected), atol=3)


@pytest.mark.parametrize('content', [None, b'', b'not an image', b'II*\0junk'])
@pytest.mark.parametrize('read_file', [read_image, read_image_size])
def test_unreadable_file_error_names_path(tmp_path, content, read_file):
    if content is not None:
        (tmp_path / 'bad.jpg').write_bytes(content)
    with pytest.raises(MMPolypError, match='bad.jpg'):
        read_file(tmp_path / 'bad.jpg')


def test_find_files_skips_hidden_files_and_follows_symlinks_once(tmp_path):
    for name in ['set/B.JPG', 'set/._B.JPG', 'set/__MACOSX/c.jpg', 'set/x.txt', 'outside/d.png']:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link, target in [('set/link', 'outside'), ('outside/loop', 'outside'), ('set/up', '.')]:
        (tmp_path / link).symlink_to(tmp_path / target)
    assert list(find_files(tmp_path / 'set')) == ['B.JPG', 'link/d.png']


def test_write_image_round_trips(tmp_path):
    write_image(tmp_path / 'new/é.png', RGB_IMAGE)
    np.testing.assert_array_equal(
        np.asarray(Image.open(tmp_path / 'new/é.png')), RGB_IMAGE[..., ::-1]
    )
    assert [path.name for path in (tmp_path / 'new').iterdir()] == ['é.png']


def test_draw_boxes_draws_outline_and_caption_on_copy():
    image = np.zeros((100, 200, 3), np.uint8)
    annotated = draw_boxes(image, [(120, 40, 180, 90)], GT_COLOUR, ['pólipo 0.9'])
    assert not image.any() and not annotated[65, 150].any()
    assert tuple(annotated[65, 120]) == tuple(annotated[90, 150]) == GT_COLOUR
    assert annotated[25:38, 120:180].any()


def test_contact_sheet_tiles_images_by_row():
    images = (np.full((50, 100, 3), value, np.uint8) for value in (60, 120, 180))
    sheet = make_contact_sheet(images, ['x' * 500, 'bad \udc80 name'], column_count=2, tile_size=50)
    assert sheet.shape == (94, 108, 3)
    assert [sheet[y, x, 0] for y, x in [(10, 20), (10, 80), (60, 20)]] == [60, 120, 180]
    assert make_contact_sheet([]).size


@pytest.mark.parametrize('options', [{}, {'progressive': True}, {'comment': 'x' * 2000}])
def test_size_of_jpeg_without_exif_is_read(tmp_path, options):
    Image.new('RGB', (301, 1027)).save(tmp_path / 'a.jpg', **options)
    assert read_image_size(tmp_path / 'a.jpg') == (301, 1027)


@pytest.mark.parametrize('suffix', ['.png', '.tif'])
@pytest.mark.parametrize('bit_depth', [8, 10, 12, 14, 16])
def test_16_bit_image_is_scaled_from_effective_bit_depth(tmp_path, bit_depth, suffix):
    cv2.imwrite(str(tmp_path / f'a{suffix}'), RGB_IMAGE.astype(np.uint16) << (bit_depth - 8))
    np.testing.assert_array_equal(read_image(tmp_path / f'a{suffix}'), RGB_IMAGE)
