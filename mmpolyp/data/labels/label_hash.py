"""The content hash by which a run of ``fit`` recognises its labels.

``fit.json`` stores the digest, so the hashed text is part of that file's format. It is spelled out
here, and does not follow the names of the classes and fields in ``records``.
"""

from mmpolyp.data.labels.records import LabelledBox, LabelSet, Sample
from mmpolyp.utils.hashing import hash_text

_BOX_KEYS = ('x1', 'y1', 'x2', 'y2', 'name', 'instance', 'crowd', 'polygons')


def hash_label_set(label_set: LabelSet, images_hash: str) -> str:
    """Hash the labels and ``images_hash``. The root directory and diagnostics are excluded."""
    samples = ', '.join(map(_format_sample, label_set.samples))
    return hash_text(
        f"(LabelSet(root='', layout={label_set.layout!r}, samples=[{samples}], "
        f'classes={label_set.classes!r}, fps={label_set.fps!r}, '
        f'published={label_set.has_published_split!r}, notes={{}}, '
        f'earlier_notes={label_set.previous_notes!r}), {images_hash!r})',
        length=16,
    )


def _format_sample(sample: Sample) -> str:
    boxes = ', '.join(map(_format_box, sample.boxes))
    return (
        f'Sample(image={sample.image!r}, boxes=[{boxes}], size={sample.size!r}, '
        f'split={sample.split!r}, video={sample.video!r}, frame={sample.frame_id!r}, '
        f'patient={sample.patient!r}, checked={sample.is_checked!r}, '
        f'source={sample.source_index!r})'
    )


def _format_box(box: LabelledBox) -> str:
    fields = ', '.join(f'{key}={value!r}' for key, value in zip(_BOX_KEYS, box, strict=True))
    return f'LabelledBox({fields})'
