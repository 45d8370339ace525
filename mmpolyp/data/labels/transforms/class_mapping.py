"""The user's class mapping (``--classes``): renaming, merging and dropping classes."""

from collections.abc import Iterable, Mapping

from mmpolyp.data.labels.records import LabelSet
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity
from mmpolyp.utils.errors import MMPolypError

ClassMapping = Mapping[str, str | None]  # from a class name to its new name, or None to drop it

RENAMED_CLASS = Diagnostic('renamed-class', Severity.WARNING, 'Renamed classes')
DROPPED_CLASS = Diagnostic('dropped-class', Severity.WARNING, 'Dropped classes')
ONLY_DROPPED_CLASSES = Diagnostic(
    'only-dropped-classes', Severity.WARNING, 'Excluded images that contain only dropped classes'
)


def map_class_name(name: str, mapping: ClassMapping) -> str | None:
    """Return the new name of a class in any spelling, or None if ``mapping`` drops it."""
    new_names = {
        normalise_class_name(old): (new or '').strip() or None for old, new in mapping.items()
    }
    return new_names.get(normalise_class_name(name), name)


def validate_class_mapping(mapping: ClassMapping, classes: Iterable[str]) -> None:
    """Raise an error if a key of ``mapping`` is not in ``classes``, as after a typing error."""
    known = {normalise_class_name(name): name for name in classes}
    if unknown := [name for name in mapping if normalise_class_name(name) not in known]:
        names = ', '.join(map(repr, known.values()))
        raise MMPolypError(f'--classes: there is no class {unknown[0]!r}; the labels have {names}')


def apply_class_mapping(label_set: LabelSet, mapping: ClassMapping) -> None:
    """Rename, merge and drop classes in place.

    An image that loses all its boxes is removed, because it is not a negative frame.
    """
    new_names = {name: map_class_name(name, mapping) for name in label_set.classes}
    for old, new in new_names.items():
        if not new:
            label_set.diagnostics += DROPPED_CLASS.with_details([repr(old)])
        elif new != old:
            label_set.diagnostics += RENAMED_CLASS.with_details([f'{old!r} to {new!r}'])
    samples = []
    for sample in label_set.samples:
        boxes = [box._replace(name=name) for box in sample.boxes if (name := new_names[box.name])]
        if sample.boxes and not boxes:
            label_set.diagnostics.append(ONLY_DROPPED_CLASSES.with_path(sample.image))
        else:
            sample.boxes = list(dict.fromkeys(boxes))
            samples.append(sample)
    label_set.samples = samples
    label_set.classes = list(dict.fromkeys(filter(None, new_names.values())))
