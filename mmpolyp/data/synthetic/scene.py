"""Procedural rendering of a synthetic clip. It resembles endoscopy, but does not model disease.

Images are ``(height, width, 3)`` uint8 BGR, and sizes are ``(width, height)`` in pixels. The
literals in the texture functions only set the appearance. A clip depends on the order in which
random numbers are drawn, so reordering the draws changes every seeded clip.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from mmpolyp.structures.boxes import Box
from mmpolyp.utils.resizing import Size

FAULTS = ('outside', 'blank', 'blurred', 'washed out')  # one at the start of each quarter of a clip

# Camera motion: a constant drift, plus four sinusoids for x, y, rotation and zoom
_OSCILLATION_FREQUENCIES = np.array([0.11, 0.08, 0.05, 0.03])  # radians per frame
_MAX_RANDOM_ANGLE = 7  # radians; at least one full period
_DRIFT_PER_FRAME = 0.004  # fraction of the height
_SHIFT_AMPLITUDE = 0.04  # fraction of the height
_ROTATION_AMPLITUDE_DEGREES = 8
_ZOOM_AMPLITUDE = 0.1  # fraction of the scale
_LIGHT_SHIFT_AMPLITUDE = 0.9  # fraction of the illumination map's margin
_MAX_TEXTURE_SIZE = 768  # pixels; a larger mucosa texture is upscaled from this size

# Lesions. Positions are fractions of the field of view's width and height.
_CLASS_COLOURS = ((120, 190, 245), (70, 45, 200), (215, 220, 240), (190, 95, 170))  # BGR
_PAIR_PROBABILITY = 0.25
_SINGLE_X_RANGES = ((0.25, 0.75),)
_PAIR_X_RANGES = ((0.22, 0.3), (0.7, 0.78))
_MIN_Y, _MAX_Y = 0.27, 0.73
_MAX_DISPLACEMENT = 0.15  # on each axis, between a lesion's first and last frame
_LESION_SHIFT_AMPLITUDE = 0.02  # in response to the camera's oscillation
# Diameters, as fractions of the field of view's shorter edge
_MIN_DIAMETER, _MAX_PAIR_DIAMETER, _MAX_SINGLE_DIAMETER = 0.12, 0.24, 0.36
_INITIAL_SCALE, _SCALE_GROWTH = 0.85, 0.3  # of a sprite, over the frames in which it is visible

_PANEL_LINES = ('PATIENT 0000', 'SYNTHETIC', '00/00/0000')
_FONT_SCALE_HEIGHT = 900  # pixels of frame height at which the font scale is 1


class Lesion(NamedTuple):
    """The ground truth of one lesion in one frame.

    Attributes:
        instance_id: Identifies the lesion within its clip, from 0.
        label: The class index, from 0.
        box: ``(x1, y1, x2, y2)`` in frame pixels.
    """

    instance_id: int
    label: int
    box: Box


class SyntheticFrame(NamedTuple):
    """A BGR image and its ground truth."""

    image: np.ndarray
    lesions: list[Lesion]
    fault: str | None  # one of FAULTS; a frame with a fault has no lesions


class _LesionTrack(NamedTuple):
    """The appearance and the linear path of one lesion."""

    start_index: int
    stop_index: int  # exclusive
    label: int
    sprite: np.ndarray
    start_position: np.ndarray  # x and y, as fractions of the field of view
    end_position: np.ndarray


@dataclass(frozen=True)
class SyntheticClip:
    """An iterable of ``SyntheticFrame``. Every iteration renders the same frames.

    Args:
        frame_count: The number of frames.
        size: The frames' width and height, in pixels.
        seed: The seed of NumPy's random generator.
        class_count: The number of lesion classes, from 0 to 4, which differ in colour. With 0, all
            frames are negative.
        period: The mean number of frames from one lesion to the next. A lesion is visible for two
            thirds of a period, and sometimes has a second one beside it.
        panel: Whether to draw placeholder text in a side panel and in a corner of the view.
        faults: Whether to include a segment for each of ``FAULTS``. The clip then starts outside
            the body.
    """

    frame_count: int = 50
    size: Size = (256, 224)
    seed: int | Sequence[int] = 0
    class_count: int = 1
    period: int = 25
    panel: bool = False
    faults: bool = False

    @property
    def fov_box(self) -> Box:
        """The field of view as ``(x1, y1, x2, y2)``, in frame pixels."""
        width, height = self.size
        # A panel takes at least a quarter of the width, and leaves an aspect ratio of at most 8:7.
        left = max(width // 4, width - height * 8 // 7) if self.panel else 0
        return left, 0, width, height

    def __iter__(self) -> Iterator[SyntheticFrame]:
        rng = np.random.default_rng(self.seed)
        left, _, right, height = self.fov_box
        fov_size = (right - left, height)
        mucosa, room = _render_mucosa(rng, height), _render_room(rng, fov_size)
        illumination = _render_illumination(rng, fov_size)
        background, fov_mask = self._render_background(), _draw_octagon_mask(fov_size)
        phases = rng.uniform(0, _MAX_RANDOM_ANGLE, 4)
        drift_angle = rng.uniform(0, _MAX_RANDOM_ANGLE)
        drift_direction = np.array([np.cos(drift_angle), np.sin(drift_angle)])
        tracks = self._sample_lesion_tracks(rng)
        for index in range(self.frame_count):
            oscillation = np.sin(index * _OSCILLATION_FREQUENCIES + phases)
            drift = _DRIFT_PER_FRAME * index * drift_direction
            image = _render_view(mucosa, illumination, fov_size, drift, oscillation)
            lesions, fault = [], self._get_fault(index)
            for instance_id, track in enumerate(tracks):
                if track.start_index <= index < track.stop_index and not fault:
                    x1, y1, x2, y2 = _draw_lesion(image, track, index, oscillation)
                    lesions.append(Lesion(instance_id, track.label, (x1 + left, y1, x2 + left, y2)))
            if fault:
                image = _apply_fault(image, fault, np.roll(room, index * height // 100, axis=1))
            frame = background.copy()
            cv2.copyTo(image, fov_mask, frame[:, left:])
            yield SyntheticFrame(frame, lesions, fault)

    def _get_fault(self, index: int) -> str | None:
        """Return the fault of frame ``index``. Each fault lasts for a sixteenth of the clip."""
        quarter, sixteenth = divmod(index * 16 // self.frame_count, 4)
        return FAULTS[quarter] if self.faults and sixteenth == 0 else None

    def _sample_lesion_tracks(self, rng: np.random.Generator) -> list[_LesionTrack]:
        left, _, right, height = self.fov_box
        tracks = []
        for period_start in range(0, self.frame_count if self.class_count else 0, self.period):
            start_index = period_start + int(rng.integers(self.period // 3 + 1))
            stop_index = start_index + max(1, self.period * 2 // 3)
            is_pair = rng.random() < _PAIR_PROBABILITY
            max_diameter = _MAX_PAIR_DIAMETER if is_pair else _MAX_SINGLE_DIAMETER
            for min_x, max_x in _PAIR_X_RANGES if is_pair else _SINGLE_X_RANGES:
                label = int(rng.integers(self.class_count))
                diameter = min(right - left, height) * rng.uniform(_MIN_DIAMETER, max_diameter)
                lower, upper = (min_x, _MIN_Y), (max_x, _MAX_Y)
                start = rng.uniform(lower, upper)
                displacement = rng.uniform(-_MAX_DISPLACEMENT, _MAX_DISPLACEMENT, 2)
                end = np.clip(start + displacement, lower, upper)
                sprite = _render_sprite(rng, diameter, _CLASS_COLOURS[label])
                tracks.append(_LesionTrack(start_index, stop_index, label, sprite, start, end))
        return tracks

    def _render_background(self) -> np.ndarray:
        """Return a black frame, with white text if the clip has a panel."""
        width, height = self.size
        background = np.zeros((height, width, 3), np.uint8)
        if not self.panel:
            return background
        left = self.fov_box[0]
        origins = {
            text: (left // 12, (3 + row) * height // 14) for row, text in enumerate(_PANEL_LINES)
        }
        origins['ID 0'] = (left + 1, height // 24)  # in the corner that the octagon leaves free
        font, scale = cv2.FONT_HERSHEY_SIMPLEX, height / _FONT_SCALE_HEIGHT
        thickness = 1 + height // 600
        for text, origin in origins.items():
            cv2.putText(background, text, origin, font, scale, (255, 255, 255), thickness)
        return background


def _generate_noise(rng: np.random.Generator, grid_size: int, size: Size) -> np.ndarray:
    """Return smooth ``(height, width)`` float32 noise, upscaled from a square Gaussian grid."""
    grid = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(grid, size, interpolation=cv2.INTER_CUBIC)


def _render_mucosa(rng: np.random.Generator, fov_height: int) -> np.ndarray:
    """Return a square texture of ``2 * fov_height`` pixels, with folds, vessels and highlights."""
    edge_length = min(2 * fov_height, _MAX_TEXTURE_SIZE)
    size = (edge_length, edge_length)
    fold_phases = np.linspace(0, 25, edge_length, dtype=np.float32)
    folds = np.sin(5 * _generate_noise(rng, 4, size) + fold_phases)
    grain = _generate_noise(rng, 150, size)
    shading = 0.92 + 0.13 * folds - 0.2 * np.maximum(folds, 0) ** 8 + 0.025 * grain
    vessel_curves = np.exp(-150 * _generate_noise(rng, 22, size) ** 2)
    vessels = vessel_curves * np.clip(_generate_noise(rng, 9, size), 0, 1)
    base_colour = rng.uniform((75, 100, 190), (110, 125, 220))
    vessel_absorption = (0.35, 0.4, 0.12)  # of blue, green and red
    texture = shading[..., None] * base_colour * (1 - vessels[..., None] * vessel_absorption)
    texture = texture.clip(0, 255).astype(np.uint8)
    highlight_axes = (1 + edge_length // 250, edge_length // 400)
    for x, y, angle in rng.integers(edge_length, size=(50, 3)).tolist():
        cv2.ellipse(
            texture, (x, y), highlight_axes, angle, 0, 360, (250, 250, 255), cv2.FILLED, cv2.LINE_AA
        )
    return cv2.resize(texture, (2 * fov_height, 2 * fov_height))


def _render_illumination(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Return a uint8 gain map (255 is 1) that darkens towards the lumen.

    It exceeds ``size`` by a quarter of the height on both axes, so that it can be shifted.
    """
    y, x = np.mgrid[0:1:64j, 0:1:64j] - rng.uniform(0.25, 0.75, (2, 1, 1))
    gain = 255 * (1 - 0.8 * np.exp(-(x**2 + y**2) / rng.uniform(0.01, 0.04)))
    margin = size[1] // 4
    gain = cv2.resize(gain.astype(np.uint8), (size[0] + margin, size[1] + margin))
    return cv2.merge([gain] * 3)


def _render_room(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Return an out-of-body view: grey and blue blocks, for walls and drapes."""
    blocks = rng.uniform(60, 200, (5, 6, 1)) * rng.uniform((1, 0.95, 0.7), (1.2, 1, 1), (5, 6, 3))
    return cv2.resize(blocks.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST)


def _draw_octagon_mask(size: Size) -> np.ndarray:
    """Return a ``(height, width)`` uint8 mask that is 1 inside the field of view."""
    y, x = np.ogrid[: size[1], : size[0]]
    corner_distance = np.minimum(x, size[0] - 1 - x) + np.minimum(y, size[1] - 1 - y)
    return (corner_distance >= min(size) // 5).astype(np.uint8)


def _render_view(
    mucosa: np.ndarray,
    illumination: np.ndarray,
    size: Size,
    drift: np.ndarray,
    oscillation: np.ndarray,
) -> np.ndarray:
    """Return the lit mucosa for one camera pose.

    Args:
        drift: ``(2,)`` x and y offsets, as fractions of the height.
        oscillation: ``(4,)`` values in [-1, 1], for x, y, rotation and zoom.
    """
    width, height = size
    angle = _ROTATION_AMPLITUDE_DEGREES * oscillation[2]
    matrix = cv2.getRotationMatrix2D((0, 0), angle, 1 + _ZOOM_AMPLITUDE * oscillation[3])
    matrix[:, 2] = (drift + _SHIFT_AMPLITUDE * oscillation[:2]) * height
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    image = cv2.warpAffine(mucosa, matrix, size, flags=flags, borderMode=cv2.BORDER_REFLECT)
    x, y = ((1 + _LIGHT_SHIFT_AMPLITUDE * oscillation[1:3]) * (height // 8)).astype(int)
    return cv2.multiply(image, illumination[y : y + height, x : x + width], scale=1 / 255)


def _render_sprite(rng: np.random.Generator, diameter: float, colour: Sequence[int]) -> np.ndarray:
    """Return a lesion: a dome with a dark rim and a highlight, about ``diameter`` pixels wide.

    The result is ``(height, width, 4)`` float32: BGR from 0 to 255, and alpha from 0 to 1.
    """
    width, height = (max(4, round(diameter * scale)) for scale in rng.uniform(0.8, 1.1, 2))
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing='ij')
    radius = np.hypot(x, y)
    highlight_x, highlight_y = rng.uniform(-0.4, 0.4, 2)
    shading = 1 - 0.55 * radius**4 + 0.03 * _generate_noise(rng, 14, (width, height))
    highlight = 200 * np.exp(-60 * ((x - highlight_x) ** 2 + (y - highlight_y) ** 2))
    bgr = shading[..., None] * colour * rng.uniform(0.92, 1.05, 3) + highlight[..., None]
    alpha = np.clip((1.04 - radius) * 12, 0, 1)
    return np.dstack([bgr.clip(0, 255), alpha]).astype(np.float32)


def _draw_lesion(
    image: np.ndarray, track: _LesionTrack, frame_index: int, oscillation: np.ndarray
) -> Box:
    """Alpha-blend a lesion into ``image`` in place, and return its box in ``image``."""
    progress = (frame_index - track.start_index) / (track.stop_index - track.start_index)
    position = track.start_position + (track.end_position - track.start_position) * progress
    centre = (position - _LESION_SHIFT_AMPLITUDE * oscillation[:2]) * image.shape[1::-1]
    scale = _INITIAL_SCALE + _SCALE_GROWTH * progress
    sprite = cv2.resize(track.sprite, None, fx=scale, fy=scale)
    height, width = sprite.shape[:2]
    max_origin = (image.shape[1] - width, image.shape[0] - height)
    x, y = np.clip(centre - (width / 2, height / 2), 0, max_origin).astype(int).tolist()
    patch = image[y : y + height, x : x + width]
    patch[:] = patch + sprite[..., 3:] * (sprite[..., :3] - patch)
    return x, y, x + width, y + height


def _apply_fault(image: np.ndarray, fault: str, room: np.ndarray) -> np.ndarray:
    """Return ``image`` degraded by ``fault``, or ``room`` if that is ``'outside'``."""
    if fault == 'blurred':
        small = cv2.GaussianBlur(cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA), None, 3)
        return cv2.resize(small, image.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    if fault == 'washed out':
        return cv2.convertScaleAbs(image, alpha=2, beta=150)
    return image // 24 if fault == 'blank' else room
