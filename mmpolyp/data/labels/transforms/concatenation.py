"""Concatenating the label sets of several sources."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmpolyp.data.labels.records import LabelSet
from mmpolyp.structures.coco import normalise_class_name
from mmpolyp.structures.diagnostics import Diagnostic, Severity

PARTIAL_CLASS = Diagnostic(
    'partial-class',
    Severity.INFO,
    'Found classes that only some sources have; --classes OLD=NEW merges them',
)


def concatenate_label_sets(label_sets: Sequence[LabelSet], source_names: Sequence[str]) -> LabelSet:
    """Return one label set with all samples, which are modified in place.

    Each sample gets its ``source_index``, and a path relative to the common root. Classes are
    joined by name, with the first spelling.
    """
    spellings: dict[str, str] = {}
    for label_set in label_sets:
        for name in label_set.classes:
            spellings.setdefault(normalise_class_name(name), name)
    samples = []
    for source_index, label_set in enumerate(label_sets):
        new_names = {name: spellings[normalise_class_name(name)] for name in label_set.classes}
        for sample in label_set.samples:
            sample.source_index = source_index
            if any(new_names[box.name] != box.name for box in sample.boxes):
                sample.boxes = [box._replace(name=new_names[box.name]) for box in sample.boxes]
        samples += label_set.samples
    classes = list(spellings.values())
    if len(label_sets) == 1:
        return replace(label_sets[0], samples=samples, classes=classes)

    sources = list(zip(source_names, label_sets, strict=True))
    combined = LabelSet(
        root=_find_common_root(label_sets),
        layout='; '.join(f'{name}: {label_set.layout}' for name, label_set in sources),
        samples=samples,
        classes=classes,
        has_published_split=all(label_set.has_published_split for label_set in label_sets),
    )
    for name, label_set in sources:
        _rebase_image_paths(label_set, combined.root)
        combined.diagnostics += [d.with_path(name, d.subject) for d in label_set.diagnostics]
        combined.previous_notes += [f'{name}: {note}' for note in label_set.previous_notes]
    combined.diagnostics += _find_partial_classes(label_sets, source_names)
    return combined


def _find_common_root(label_sets: Sequence[LabelSet]) -> str:
    components = os.path.commonprefix([Path(label_set.root).parts for label_set in label_sets])
    return Path(*components).as_posix() if components else ''


def _rebase_image_paths(label_set: LabelSet, root: str) -> None:
    for sample in label_set.samples:
        path = Path(label_set.get_path(sample.image)).as_posix()
        sample.image = path.removeprefix(root.rstrip('/') + '/') if root else path


def _find_partial_classes(
    label_sets: Sequence[LabelSet], source_names: Sequence[str]
) -> list[Diagnostic]:
    """Report the classes that some sources lack.

    They may be synonyms, or lesions that a source does not annotate. Both degrade training.
    """
    classes_by_source = [
        {box.name for sample in label_set.samples for box in sample.boxes}
        for label_set in label_sets
    ]
    source_counts = Counter(name for classes in classes_by_source for name in classes)
    positive_source_count = sum(map(bool, classes_by_source))
    return [
        PARTIAL_CLASS.with_path(source_name, class_name)
        for classes, source_name in zip(classes_by_source, source_names, strict=True)
        for class_name in sorted(classes)
        if source_counts[class_name] < positive_source_count
    ]
