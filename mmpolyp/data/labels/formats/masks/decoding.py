"""Decoding one mask file into regions of uniform colour, despite JPEG noise, palettes and alpha.

The classes of the colours are decided for the whole dataset, in ``label_map`` and ``reader``.
"""

from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from mmpolyp.data.io.images import read_image
from mmpolyp.data.labels.formats.masks.regions import (
    MAX_SPECKLE_AREA,
    convert_mask_to_box,
    iter_connected_components,
)
from mmpolyp.data.labels.records import DEFAULT_CLASS, LabelledBox
from mmpolyp.utils.errors import MMPolypError

MaskColour = tuple[int, ...]  # BGR; a grey value is repeated three times
BLACK, WHITE, VOC_VOID = (0, 0, 0), (255, 255, 255), (192, 224, 224)
_JPEG_NOISE_LEVEL = 32  # in grey levels
_MIN_BACKGROUND_FRACTION = 0.75  # of a mask's border; no lesion covers as much
# In a lossy mask: the colour variation within a uniform area, and within one class.
_MAX_LOCAL_VARIATION, _MAX_CLASS_VARIATION = 16, 48
_MAX_COLOUR_COUNT = 64
_MAX_QUANTISATION_ERROR = 10  # a higher median error indicates a photograph
_AREA_KERNEL = np.ones((5, 5), np.uint8)  # a colour that fills this is not an edge artefact
_PILLOW_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


class MaskRegion(NamedTuple):
    """A connected component of one colour, as a box with its polygons."""

    box: LabelledBox
    colour: MaskColour


class DecodedMask(NamedTuple):
    """The regions of a mask that differ from its ``background``.

    Attributes:
        size: ``(width, height)``.
        border: The dominant colour of the image border, if there is one.
        is_lossy: Whether the mask has compression noise or blurred edges.
        is_below_noise_level: Whether it is not uniform, but no value exceeds the JPEG noise level.
    """

    size: tuple[int, int]
    background: MaskColour
    border: MaskColour | None = None
    regions: tuple[MaskRegion, ...] = ()
    has_speckles: bool = False
    is_lossy: bool = False
    is_below_noise_level: bool = False
    is_photograph: bool = False


def compute_colour_distance(first: MaskColour, second: MaskColour) -> int:
    """Return the Chebyshev distance: the maximum difference in any channel."""
    return max(abs(a - b) for a, b in zip(first, second, strict=True))


def decode_mask(path: str, background: MaskColour | None, use_palette_indices: bool) -> DecodedMask:
    """Read a mask file and segment it by colour.

    Args:
        background: The background colour. None selects the colour of the border, or else black.
        use_palette_indices: Read the indices of a palette PNG instead of its colours.
    """
    mask = _load_mask(path, use_palette_indices)
    brightness = _compute_channel_max(mask)
    is_binary = mask.ndim == 2 and _is_binary(mask)  # the usual case needs no colour search
    is_lossy = _is_jpeg(path) or (not is_binary and _has_jpeg_artefacts(brightness))
    noise_level = _JPEG_NOISE_LEVEL if is_lossy else 0
    border = _find_border_colour(mask, noise_level)
    background = background or border or BLACK
    result = DecodedMask((mask.shape[1], mask.shape[0]), background, border, is_lossy=is_lossy)
    contrast = brightness if background == BLACK else _compute_distance_map(mask, background)
    foreground = (contrast > noise_level).view(np.uint8) if is_lossy else contrast
    left, top, width, height = cv2.boundingRect(foreground)
    if not width:
        # JPEG compression may turn an empty mask dark grey, but leaves it uniform.
        return result._replace(is_below_noise_level=bool(contrast.min() < contrast.max()))
    crop = np.s_[top : top + height, left : left + width]
    mask, contrast = mask[crop], contrast[crop]

    if is_binary:
        colours = [_get_peak_colour(mask, contrast)]
    else:
        colours = _find_region_colours(mask, contrast, is_lossy)
    min_contrast = min(compute_colour_distance(colour, background) for colour in colours)
    layers = [(contrast > max(min_contrast // 2, noise_level)).view(np.uint8)]
    if len(colours) > 1:
        distances = np.array([_compute_distance_map(mask, colour) for colour in colours])
        is_large = cv2.countNonZero(layers[0]) > 0.1 * result.size[0] * result.size[1]
        if is_large and np.median(distances.min(0)[layers[0] > 0]) > _MAX_QUANTISATION_ERROR:
            return result._replace(is_photograph=True)
        nearest = distances.argmin(0)
        layers = [layers[0] & (nearest == index) for index in range(len(colours))]
        if is_lossy:  # the edge of a bright region resembles a thin region of a darker colour
            kernel = _AREA_KERNEL[:3, :3]
            layers = [cv2.morphologyEx(layer, cv2.MORPH_OPEN, kernel) for layer in layers]

    regions, has_speckles = [], False
    for colour, layer in zip(colours, layers, strict=True):
        for x, y, component in iter_connected_components(layer):
            box = convert_mask_to_box(component, DEFAULT_CLASS, (left + x, top + y))
            if box and cv2.countNonZero(component) > MAX_SPECKLE_AREA:
                pixels = mask[y : y + len(component), x : x + component.shape[1]]
                region_colour = _compute_mean_colour(pixels, component) if is_lossy else colour
                regions.append(MaskRegion(box, region_colour))
            else:
                has_speckles = True
    return result._replace(regions=tuple(regions), has_speckles=has_speckles)


def read_foreground(path: str) -> tuple[np.ndarray, int]:
    """Return a mask's binary foreground, whatever its colours, and its downsampling factor."""
    if not _is_jpeg(path):
        brightness, stride = _compute_channel_max(_load_mask(path, use_palette_indices=False)), 1
    else:
        brightness, stride = read_image(path, cv2.IMREAD_REDUCED_GRAYSCALE_2), 2
    peak = int(brightness.max())
    is_index_mask = stride == 1 and peak < 2 * _JPEG_NOISE_LEVEL
    threshold = 0 if is_index_mask else max(peak, _JPEG_NOISE_LEVEL) // 2
    return (brightness > threshold).view(np.uint8), stride


def _is_jpeg(path: str) -> bool:
    return path.lower().endswith(('.jpg', '.jpeg'))


def _load_mask(path: str, use_palette_indices: bool) -> np.ndarray:
    """Return a uint8 array of shape ``(h, w)`` or ``(h, w, 3)``. Transparent pixels are black."""
    if _is_palette_png(path):
        indices = _read_palette_indices(path, force=use_palette_indices)
        if indices is not None:
            return indices
    if _is_multipage_tiff(path):
        raise MMPolypError(f'{path}: this mask has several pages; merge them into one')
    mask = read_image(path, cv2.IMREAD_UNCHANGED)
    if mask.dtype != np.uint8:
        peak = float(mask.max())
        needs_scaling = peak > 255 or (mask.dtype.kind == 'f' and 0 < peak <= 1)
        scale = 255 / peak if needs_scaling else 1
        mask = np.ceil(mask.clip(0) * scale).clip(0, 255).astype(np.uint8)
    if mask.ndim == 3 and mask.shape[2] == 4:
        alpha, mask = mask[..., 3].copy(), mask[..., :3].copy()
        # If alpha is 0 everywhere but the colours vary, the writer never set alpha.
        is_empty = not alpha.any() and (mask == mask[0, 0]).all()
        if alpha.min() < alpha.max() or is_empty:
            mask[alpha <= alpha.max() // 2] = 0
            return mask if mask.any() else alpha  # a mask drawn in black exists only in alpha
    if mask.ndim == 3 and (mask[::4, ::4, :2] == mask[::4, ::4, 1:]).all():
        return cv2.extractChannel(mask, 0)  # greyscale, the usual case
    return mask


def _is_multipage_tiff(path: str) -> bool:
    """Return whether a TIFF has a second page that is not a thumbnail."""
    if path.lower().endswith(('.tif', '.tiff')):
        with suppress(EOFError, *_PILLOW_ERRORS), Image.open(path) as image:
            size = image.size
            image.seek(1)
            return image.size == size
    return False


def _is_palette_png(path: str) -> bool:
    with open(path, 'rb', buffering=0) as stream:
        header = stream.read(26)
    return header.startswith(b'\x89PNG') and header[25:] == b'\x03'


def _read_palette_indices(path: str, force: bool) -> np.ndarray | None:
    """Return the indices of a palette PNG if ``force`` is set or two of them have one colour."""
    try:
        with Image.open(path) as image:
            indices = np.asarray(image)
            palette = np.resize([*(image.getpalette() or ()), *[0] * 768], (256, 3))
    except _PILLOW_ERRORS:
        return None  # read_image reports the error
    colours = palette[np.flatnonzero(np.bincount(indices.ravel()))]
    return indices if force or len(np.unique(colours, axis=0)) < len(colours) else None


def _to_colour(pixel: np.ndarray) -> MaskColour:
    return tuple(np.resize(pixel, 3).astype(int).tolist())


def _compute_mean_colour(mask: np.ndarray, selection: np.ndarray) -> MaskColour:
    means = cv2.mean(mask, selection)
    return tuple(round(means[channel if mask.ndim == 3 else 0]) for channel in range(3))


def _compute_channel_max(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2:
        return image
    blue, green, red = cv2.split(image)
    return cv2.max(cv2.max(blue, green), red)


def _compute_distance_map(mask: np.ndarray, colour: MaskColour) -> np.ndarray:
    """Return each pixel's Chebyshev distance from ``colour``."""
    if mask.ndim == 2 and len(set(colour)) > 1:
        mask = cv2.cvtColor(mask, cv2.COLOR_GRAY2BGR)
    return _compute_channel_max(cv2.absdiff(mask, (*colour, 0)))


def _find_border_colour(mask: np.ndarray, tolerance: int) -> MaskColour | None:
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])[::8, None]
    border = np.resize(border, (max(len(border), 8), *border.shape[1:]))
    median = _to_colour(np.sort(border, axis=0)[len(border) // 2])
    if np.mean(_compute_distance_map(border, median) <= tolerance) < _MIN_BACKGROUND_FRACTION:
        return None
    for colour in (BLACK, WHITE):
        if compute_colour_distance(colour, median) <= tolerance:
            return colour
    return median


def _is_binary(grey: np.ndarray) -> bool:
    """Return whether all non-zero pixels have the same value."""
    return np.count_nonzero(grey == max(grey.max(), 1)) == np.count_nonzero(grey)


def _get_peak_colour(mask: np.ndarray, contrast: np.ndarray) -> MaskColour:
    return _to_colour(mask[np.unravel_index(contrast.argmax(), contrast.shape)])


def _has_jpeg_artefacts(brightness: np.ndarray) -> bool:
    """Detect a lossless copy of a JPEG, which has many values, some just below the peak."""
    values = np.flatnonzero(cv2.calcHist([brightness], [0], None, [256], [0, 256]))
    near_peak_count = np.count_nonzero(values > values[-1] - _JPEG_NOISE_LEVEL)
    return bool(len(values) >= 6 and values[-1] >= 2 * _JPEG_NOISE_LEVEL and near_peak_count > 2)


def _find_region_colours(
    mask: np.ndarray, contrast: np.ndarray, is_lossy: bool
) -> list[MaskColour]:
    """Return the foreground colours that fill an area, or else the colour of highest contrast."""
    smoothed = cv2.blur(mask, (3, 3)) if is_lossy else mask
    gradient = _compute_channel_max(cv2.morphologyEx(smoothed, cv2.MORPH_GRADIENT, _AREA_KERNEL))
    is_uniform = gradient <= (_MAX_LOCAL_VARIATION if is_lossy else 0)
    unassigned = is_uniform & (contrast > (_JPEG_NOISE_LEVEL if is_lossy else 0))
    tolerance = _MAX_CLASS_VARIATION if is_lossy else 0
    colours: list[MaskColour] = []
    while unassigned.any() and len(colours) < _MAX_COLOUR_COUNT:
        seed = _to_colour(smoothed[np.unravel_index(unassigned.argmax(), unassigned.shape)])
        cluster = unassigned & (_compute_distance_map(smoothed, seed) <= tolerance)
        colours.append(_compute_mean_colour(smoothed, cluster.view(np.uint8)))
        unassigned &= ~cluster
    if not colours:
        return [_get_peak_colour(mask, contrast)]
    # The "ignore" boundary that is drawn around objects may be too thin to fill an area.
    for colour in () if is_lossy else (WHITE, VOC_VOID):
        if colour not in colours and contrast[_compute_distance_map(mask, colour) == 0].any():
            colours.append(colour)
    return colours
