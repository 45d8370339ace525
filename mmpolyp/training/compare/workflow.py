"""Running a grid of methods, seeds and cross-validation folds on one dataset."""

import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch

from mmpolyp.evaluation.comparison.runs import RunMetrics
from mmpolyp.evaluation.comparison.summary import summarise_runs
from mmpolyp.evaluation.comparison.writer import COMPARISON_FILE_NAMES, write_comparison
from mmpolyp.evaluation.metrics import DEFAULT_THRESHOLD, measure
from mmpolyp.plugin.compat import cuda_devices
from mmpolyp.structures.coco import load_coco
from mmpolyp.structures.diagnostics import format_diagnostics, print_notes
from mmpolyp.training.compare.experiment import Experiment
from mmpolyp.training.compare.folds import Fold, prepare_folds
from mmpolyp.training.compare.grid import build_row_configs, needs_pool, read_grid_rows
from mmpolyp.training.result_cache import RESULT_FILE, run_cached
from mmpolyp.utils.errors import MMPolypError
from mmpolyp.utils.files import PathLike, lock_output_directory
from mmpolyp.utils.progress import track_progress

DEFAULT_METRICS = ('AP', 'AP50', 'AP75')


def _initialise_worker(thread_count: int) -> None:
    torch.set_num_threads(thread_count)
    multiprocessing.set_start_method(None, force=True)  # the config sets it for its data loaders


def _map_experiments(
    function: Callable[[Experiment], Any],
    experiments: Sequence[Experiment],
    worker_count: int,
    description: str,
) -> list:
    if worker_count == 1:
        return [function(experiment) for experiment in track_progress(experiments, description)]
    thread_count = max(1, torch.get_num_threads() // worker_count)
    context = multiprocessing.get_context('spawn')
    with ProcessPoolExecutor(worker_count, context, _initialise_worker, (thread_count,)) as pool:
        return list(track_progress(pool.map(function, experiments), description, len(experiments)))


def run_comparison(
    grid: PathLike,
    labelled: PathLike,
    output_directory: PathLike,
    *,
    unlabelled: PathLike | None = None,
    test: Sequence[PathLike] = (),
    rows: Sequence[str] = (),
    seeds: int = 3,
    folds: int = 1,
    fraction: Sequence[float] = (1.0,),
    on: str = 'test',
    metrics: Sequence[str] = (),
    threshold: float | None = None,
    jobs: int = 1,
    row_overrides: Mapping[str, Any] | None = None,
) -> str:
    """Run each experiment that is not cached in ``output_directory``; return the result table.

    The keyword arguments from ``unlabelled`` to ``jobs`` are the options of ``mmpolyp compare``.

    Args:
        grid: A config with ``rows``; the first is the baseline.
        labelled: A directory that ``mmpolyp import`` wrote.
        row_overrides: Settings that override those of every row, such as ``detector``.
    """
    if not (min(seeds, folds, jobs) >= 1 and all(0 < value <= 1 for value in fraction)):
        raise MMPolypError(
            f'seeds ({seeds}), folds ({folds}) and jobs ({jobs}) must be at least 1, '
            f'and fraction ({", ".join(map(str, fraction))}) must be in (0, 1]'
        )
    metric_names = list(dict.fromkeys(metrics or DEFAULT_METRICS))
    threshold = DEFAULT_THRESHOLD if threshold is None else threshold
    row_settings = read_grid_rows(grid, rows, row_overrides or {})
    directory = Path(output_directory).resolve()
    data_directory = directory / 'data'
    is_previous_comparison = (data_directory / RESULT_FILE).exists()
    with lock_output_directory(
        directory, 'compare', COMPARISON_FILE_NAMES, overwrite=is_previous_comparison
    ):
        run_cached(data_directory, lambda: None)  # marks the directory as written by mmpolyp
        prepared_folds, diagnostics = prepare_folds(
            Path(labelled), unlabelled, data_directory, folds, sorted(set(fraction)), on, test
        )
        _validate_metrics(metric_names, threshold, prepared_folds[0].test_path)
        notes = format_diagnostics(diagnostics) + _check_pools(row_settings, prepared_folds)
        print_notes(notes)
        process_count = max(cuda_devices.count_usable_gpus(), 1) if jobs == 1 else 1
        experiments = []
        for fold, seed, (name, row) in product(prepared_folds, range(seeds), row_settings.items()):
            if needs_pool(row) and not fold.pool_path:
                continue
            detector_config, pretraining_config = build_row_configs(row, fold, seed)
            experiment = Experiment(
                row_name=name,
                seed=seed,
                fold=fold,
                detector_config=detector_config,
                pretraining_config=pretraining_config,
                output_directory=directory,
                process_count=process_count,
                threshold=threshold,
            )
            experiments.append(experiment)
        runs = _run_experiments(experiments, jobs)
        by_row = {experiment.row_name: experiment for experiment in experiments}
        costs = {
            name: experiment.measure_cost()
            for name, experiment in track_progress(by_row.items(), 'Measuring speed')
        }
        comparison = summarise_runs(runs, metric_names, costs)
        return write_comparison(directory, comparison, threshold, notes)


def _validate_metrics(metric_names: Sequence[str], threshold: float, gt_path: Path) -> None:
    """Reject a metric name or a threshold that ``measure`` does not accept, before any training."""
    result = measure(load_coco(gt_path), [], threshold=threshold, resamples=0, truth_file=gt_path)
    known_names = list(result.metrics['intervals'])
    if unknown_names := [name for name in metric_names if name not in known_names]:
        raise MMPolypError(f'unknown metrics {unknown_names}; use {", ".join(known_names)}')


def _check_pools(rows: Mapping[str, dict], folds: Sequence[Fold]) -> list[str]:
    """Return a note if some rows have no pool at a fraction of 1; raise if they never have one."""
    names = ', '.join(name for name, row in rows.items() if needs_pool(row))
    if not names or all(fold.pool_path for fold in folds):
        return []
    if not any(fold.pool_path for fold in folds):
        raise MMPolypError(
            'rows with pretrain or ppg need unlabelled images; pass --unlabelled or --fraction'
        )
    return [f'With all the labels there is no pool, so these rows are skipped there: {names}.']


def _run_experiments(experiments: Sequence[Experiment], worker_count: int) -> list[RunMetrics]:
    """Run each distinct pre-training once, and then each experiment."""
    by_pretraining = {
        experiment.pretraining_directory: experiment
        for experiment in experiments
        if experiment.pretraining_config
    }
    distinct = list(by_pretraining.values())
    _map_experiments(Experiment.pretrain_backbone, distinct, worker_count, 'Pre-training runs')
    results = _map_experiments(Experiment.train_and_evaluate, experiments, worker_count, 'Runs')
    return [run for runs in results for run in runs]
