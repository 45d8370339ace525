"""Grouped cross-validation: the training, test and pool files of each fold of a comparison."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from mmpolyp.data.labels.coco_loading import load_coco_labels
from mmpolyp.data.sources.frame_list import format_pool_diagnostics, list_frames
from mmpolyp.data.splits.assignment import SPLITS, partition_by_group
from mmpolyp.data.splits.held_out import HeldOut, add_patient_ids, drop_held_out
from mmpolyp.data.splits.splitter import DUPLICATE_IMAGE, SplitSource, split_images
from mmpolyp.evaluation.ground_truth import GroundTruth
from mmpolyp.plugin.datasets.frames import require_image_files
from mmpolyp.plugin.datasets.lesions import get_sorted_categories
from mmpolyp.structures.coco import IMPORT_RECORD_KEY, Coco
from mmpolyp.structures.coco_sets import (
    load_coco_with_absolute_paths,
    make_coco_paths_absolute,
    merge_coco_datasets,
    save_coco_with_relative_paths,
    select_coco_subset,
)
from mmpolyp.structures.diagnostics import Diagnostic, Severity, format_diagnostics, print_notes
from mmpolyp.structures.provenance import drop_model_labelled
from mmpolyp.training.content_hash import hash_coco
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, get_unique_names
from mmpolyp.utils.hashing import hash_values


@dataclass(frozen=True)
class Fold:
    """The COCO files of one fold, with one fraction of its labels.

    Attributes:
        test_paths: The fold's own test set, then the external ones, by name.
        content_hash: Covers all files but the external test sets, so adding one retrains nothing.
    """

    index: int
    label_fraction: float
    train_path: Path
    test_paths: dict[str, Path]
    pool_path: Path | None
    content_hash: str

    @property
    def test_path(self) -> Path:
        """The fold's own test set."""
        return next(iter(self.test_paths.values()))


def prepare_folds(
    labelled: Path,
    unlabelled: PathLike | None,
    output_directory: Path,
    fold_count: int,
    label_fractions: Sequence[float],
    evaluation_split: str,
    external_tests: Sequence[PathLike] = (),
) -> tuple[list[Fold], list[Diagnostic]]:
    """Write each fold's COCO files into ``output_directory``.

    No held-out patient or image is in a fold's training set or pool.

    Args:
        labelled: A directory that ``mmpolyp import`` wrote.
        fold_count: 1 keeps the imported split. More folds partition all images.
        label_fractions: Each is a fraction of training images that keep their labels. The others
            are added to the pool.
        evaluation_split: 'test' or 'val'. With 'val', no fold contains the test images.
        external_tests: COCO files or imported directories, on which every fold is also evaluated.

    Returns:
        The folds for each fraction, and diagnostics on the images that were excluded.
    """
    splits, diagnostics = _load_disjoint_splits(labelled, evaluation_split)
    external_sets = _load_external_tests(
        external_tests, labelled / f'{evaluation_split}.json', splits['train']
    )
    # The pool is filtered against all folds at once, so one pre-training serves them all.
    held_out_sets = [splits[name] for name in SPLITS if name != 'train' or fold_count > 1]
    if external_sets:
        held_out_sets += external_sets.values()
        external = HeldOut.from_coco(merge_coco_datasets(list(external_sets.values())))
        for name in SPLITS if fold_count > 1 else ['train']:
            splits[name], exclusions = drop_held_out(splits[name], external)
            diagnostics += _collect_diagnostics('--labelled', (), exclusions)
        if not splits['train']['images']:
            raise MMPolypError(f'{labelled}: every training image is also in a --test set')
    if fold_count == 1:
        train_sets, test_sets = [splits['train']], [splits[evaluation_split]]
    else:
        split_names = SPLITS if evaluation_split == 'test' else ('train', 'val')
        test_sets = partition_by_group(
            merge_coco_datasets([splits[name] for name in split_names]), [1] * fold_count
        )
        train_sets = [
            merge_coco_datasets(test_sets[:index] + test_sets[index + 1 :])
            for index in range(fold_count)
        ]
    test_sets = list(map(drop_model_labelled, test_sets))
    if not all(test_set['images'] for test_set in test_sets):
        raise MMPolypError(
            f'{labelled} has too few patients or videos for --folds {fold_count}'
            if fold_count > 1
            else f'{labelled} has no {evaluation_split} images'
        )
    if not all(test_set['annotations'] for test_set in test_sets):
        advice = '; use fewer folds' if fold_count > 1 else ''
        raise MMPolypError(f'{labelled}: a {evaluation_split} set has no lesion{advice}')

    common_pools = []
    if unlabelled:
        frames = add_patient_ids(list_frames(unlabelled), None)
        frames, exclusions = drop_held_out(
            frames, HeldOut.from_coco(merge_coco_datasets(held_out_sets))
        )
        common_pools = [frames]
        diagnostics += _collect_diagnostics(
            '--unlabelled', format_pool_diagnostics(unlabelled), exclusions
        )
    external_paths = {
        name: _save_by_hash(coco, output_directory) for name, coco in external_sets.items()
    }
    folds = []
    for label_fraction, index in product(label_fractions, range(fold_count)):
        train_set, test_set, pools = train_sets[index], test_sets[index], common_pools
        if label_fraction < 1:
            train_set, remainder = partition_by_group(
                train_set, [label_fraction, 1 - label_fraction]
            )
            pools = [*common_pools, {**remainder, 'annotations': []}]
        train_path = _save_by_hash(train_set, output_directory)
        test_path = _save_by_hash(test_set, output_directory)
        pool_path = _save_by_hash(merge_coco_datasets(pools), output_directory) if pools else None
        file_names = [path.name for path in (train_path, test_path, pool_path) if path]
        test_paths = {evaluation_split: test_path, **external_paths}
        folds.append(
            Fold(index, label_fraction, train_path, test_paths, pool_path, hash_values(file_names))
        )
    return folds, diagnostics


def _load_external_tests(
    sources: Sequence[PathLike], split_path: Path, train_set: Coco
) -> dict[str, Coco]:
    """Load further test sets by a unique name, with the category ids of ``train_set``."""
    paths = [
        Path(source, 'test.json') if Path(source).is_dir() else Path(source) for source in sources
    ]
    _, *names = get_unique_names([split_path, *paths])
    test_sets = {}
    for name, path in zip(names, paths, strict=True):
        if name == split_path.name:
            raise MMPolypError(f'{path}: this split of --labelled is always evaluated; omit it')
        coco, diagnostics = load_coco_labels(path)
        print_notes(f'{path}: {line}' for line in format_diagnostics(diagnostics))
        coco = make_coco_paths_absolute(coco, path)
        get_sorted_categories(coco, path)  # rejects a list of unlabelled images
        GroundTruth(coco, path)  # rejects invalid labels before training, rather than after it
        require_image_files(coco['images'], str(path))
        if not (coco := drop_model_labelled(coco))['images']:
            raise MMPolypError(
                f'{path}: a model made all these labels or selected their frames for review; '
                'test on boxes that a person drew outside the review page'
            )
        try:
            coco = merge_coco_datasets([select_coco_subset(train_set, []), coco])
        except MMPolypError as error:
            raise MMPolypError(
                f'{path}: {error}; rename it with mmpolyp import --classes'
            ) from None
        test_sets[name.removesuffix('.json')] = coco
    return test_sets


def _load_disjoint_splits(
    labelled: Path, evaluation_split: str
) -> tuple[dict[str, Coco], list[Diagnostic]]:
    """Load an import's three splits, without groups that leak across them, unless published so."""
    paths = {name: labelled / f'{name}.json' for name in SPLITS}
    splits = {
        name: load_coco_with_absolute_paths(path)
        for name, path in paths.items()
        if name in ('train', evaluation_split) or path.exists()
    }
    merged = merge_coco_datasets(list(splits.values()))
    declared_splits = [name for name, coco in splits.items() for _ in coco['images']]
    import_record = splits['train'].get(IMPORT_RECORD_KEY, {})
    source = SplitSource(
        image_indices=range(len(declared_splits)),
        predefined=dict(enumerate(declared_splits)),
        published=bool(import_record.get('published')),
    )
    result = split_images(merged, root='', fractions={}, seed=0, sources=[source], previous={})
    if any(declared_splits[index] != name for index, name in result.assignment.items()):
        raise MMPolypError(
            f'{labelled}: nearly every patient or video is in two splits; import it with --resplit'
        )
    disjoint_splits = {}
    for name in SPLITS:
        indices = [index for index in sorted(result.assignment) if declared_splits[index] == name]
        disjoint_splits[name] = select_coco_subset(
            merged, (merged['images'][index] for index in indices)
        )
    exclusions = [item for item in result.diagnostics if item.code != DUPLICATE_IMAGE.code]
    stored_notes = import_record.get('notes', ())
    return disjoint_splits, _collect_diagnostics('--labelled', stored_notes, exclusions)


def _collect_diagnostics(
    option: str, stored_notes: Iterable[str], diagnostics: Iterable[Diagnostic]
) -> list[Diagnostic]:
    """Combine the notes stored in a source with new diagnostics, all prefixed with ``option``."""
    stored = [Diagnostic('stored-note', Severity.WARNING, note) for note in stored_notes]
    return [item._replace(message=f'{option}: {item.message}') for item in (*stored, *diagnostics)]


def _save_by_hash(coco: Coco, directory: Path) -> Path:
    """Save ``coco`` under its content hash. It is always rewritten, since images may have moved."""
    return save_coco_with_relative_paths(directory / f'{hash_coco(coco)}.json', coco)
