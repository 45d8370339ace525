"""A frame of a pool source, whose field of view is detected lazily."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from mmpolyp.data.fov.field_of_view import AnyFrame, FieldOfView
from mmpolyp.data.fov.redaction import Redactor
from mmpolyp.data.video.frame import SeekPoint


@dataclass
class SourceFrame:
    """A frame that is a candidate for the pool.

    Attributes:
        time: Seconds since the start of the source; NaN for a still.
        image: None if the frame is unreadable.
        find_fov: Returns the field of view of ``image``.
    """

    index: int
    time: float
    image: AnyFrame | None
    find_fov: Callable[[AnyFrame], FieldOfView]
    redactor: Redactor = field(default_factory=Redactor)
    bookmark: SeekPoint = SeekPoint()

    @cached_property
    def fov(self) -> FieldOfView:
        """The field of view for quality assessment. Most frames are dropped before it is needed."""
        assert self.image is not None
        return self.find_fov(self.image)

    @property
    def has_cached_fov(self) -> bool:
        """Whether ``fov`` has been computed."""
        return 'fov' in vars(self)

    def redact(self, max_size: int) -> np.ndarray:
        """Return the cropped and redacted image, with a longer edge of at most ``max_size``."""
        assert self.image is not None
        # A field of view that was reused from a previous frame is not safe for redaction.
        is_fov_exact = self.find_fov == self.redactor.find_fov
        return self.redactor(self.image, max_size, fov=self.fov if is_fov_exact else None).image
