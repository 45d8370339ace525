"""The types that all inference backends share."""

from collections.abc import Callable

import numpy as np

# (n, 4) boxes as x1, y1, x2, y2, (n,) scores in descending order, and (n,) class indices.
Predictions = tuple[np.ndarray, np.ndarray, np.ndarray]
# Maps a preprocessed (H, W, 3) uint8 BGR image and a minimum score to predictions after NMS.
Network = Callable[[np.ndarray, float], Predictions]
# Maps a preprocessed image to the outputs of an ONNX graph.
GraphRunner = Callable[[np.ndarray], list[np.ndarray]]

MAX_DETECTIONS = 100  # per image, after NMS
