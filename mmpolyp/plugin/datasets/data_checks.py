"""Existence checks for dataset paths. Each error names the command that creates the data."""

import os

from mmpolyp.utils.errors import MMPolypError


def require_frames(source: str) -> None:
    """Raise ``MMPolypError`` unless ``source``, a pool, image directory or COCO file, exists."""
    if os.path.splitext(source)[1] == '.json':  # a COCO file comes from `import`, not `frames`
        require_labels(source)
    if not os.path.exists(source):
        raise MMPolypError(
            f'{source}: no such directory or file. Extract frames from your recordings with: '
            f'mmpolyp frames RECORDINGS --out {source}'
        )


def require_labels(ann_file: str) -> None:
    """Raise ``MMPolypError`` unless the COCO file ``ann_file`` exists."""
    if not os.path.exists(ann_file):
        raise MMPolypError(
            f'{ann_file}: no such file. Create train.json, val.json and test.json from your labels '
            f'with: mmpolyp import LABELS --out {os.path.dirname(ann_file) or "."}'
        )
