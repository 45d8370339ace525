"""Each method's mean metrics over its runs, and paired t-intervals for its differences."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import stats

from mmpolyp.evaluation.comparison.runs import ModelCost, RunMetrics

_ValuesByRun = Mapping[tuple[int, int], float]  # by fold and seed


@dataclass(frozen=True)
class MetricSummary:
    """One metric over a method's runs, with AP and fractions from 0 to 100.

    Fields are keys of comparison.json.

    Attributes:
        spread: The sample standard deviation; None for a single run.
        difference: The mean paired difference from the baseline; None if no run has a pair.
        margin: Half the width of the 95% interval of ``difference``; None for a single pair.
        conclusion: Whether ``difference`` is significant, and in which direction.
    """

    values: list[float]
    mean: float
    spread: float | None
    difference: float | None
    margin: float | None
    conclusion: str


@dataclass(frozen=True)
class MethodSummary:
    """A row of the tables: one method, on one test set, with one fraction of the labels.

    Attributes:
        metrics: Those requested metrics that at least one run has.
    """

    row: str
    test: str
    fraction: float
    run_count: int
    metrics: dict[str, MetricSummary]
    cost: ModelCost


@dataclass(frozen=True)
class Comparison:
    """The summaries of all runs, ordered by test set, then fraction, then method.

    Attributes:
        methods: The methods' names. The first is the baseline.
        metric_names: The tables' metrics. Figures and the tables' differences show the first.
    """

    runs: Sequence[RunMetrics]
    methods: list[str]
    tests: list[str]
    fractions: list[float]
    metric_names: Sequence[str]
    summaries: list[MethodSummary]


def summarise_runs(
    runs: Sequence[RunMetrics], metric_names: Sequence[str], costs: Mapping[str, ModelCost]
) -> Comparison:
    """Summarise each method of ``costs``. Runs are paired with the first's by fold and seed."""
    methods, tests = list(costs), list(dict.fromkeys(run.test for run in runs))
    fractions, fold_count = sorted({run.fraction for run in runs}), len({run.fold for run in runs})
    groups = defaultdict(list)
    for run in runs:
        groups[run.test, run.fraction, run.row].append(run)
    summaries = []
    for test, fraction, method in product(tests, fractions, methods):
        if not (method_runs := groups[test, fraction, method]):
            continue
        metrics = {}
        for name in metric_names:
            if values := _collect_values(method_runs, name):
                baseline = _collect_values(groups[test, fraction, methods[0]], name)
                metrics[name] = _summarise_metric(name, values, baseline, fold_count)
        summaries.append(
            MethodSummary(method, test, fraction, len(method_runs), metrics, costs[method])
        )
    return Comparison(runs, methods, tests, fractions, metric_names, summaries)


def _collect_values(runs: Sequence[RunMetrics], name: str) -> _ValuesByRun:
    scale = 1 if name.endswith(('_minute', '_seconds', '_frames')) else 100
    return {(run.fold, run.seed): scale * run.metrics[name] for run in runs if name in run.metrics}


def _summarise_metric(
    name: str, values: _ValuesByRun, baseline: _ValuesByRun, fold_count: int
) -> MetricSummary:
    differences = {key: value - baseline[key] for key, value in values.items() if key in baseline}
    difference, margin = compute_paired_interval(differences, fold_count)
    if difference is None:
        conclusion = 'no baseline'
    elif margin is None:
        conclusion = 'one run'
    elif abs(difference) <= margin:
        conclusion = 'within noise'
    else:
        is_lower_better = 'false_' in name or '_delay_' in name
        conclusion = 'better' if (difference < 0) == is_lower_better else 'worse'
    samples = list(values.values())
    spread = float(np.std(samples, ddof=1)) if len(samples) > 1 else None
    return MetricSummary(samples, float(np.mean(samples)), spread, difference, margin, conclusion)


def compute_paired_interval(
    differences: _ValuesByRun, fold_count: int
) -> tuple[float | None, float | None]:
    """Return the mean of ``differences``, and the half-width of its 95% t-interval.

    With one fold, the seeds are the samples. With several, the folds are: a fold's seeds share
    their data, so they are averaged. Folds share training images, so the variance gets Nadeau and
    Bengio's correction ("Inference for the generalization error", 2003), which adds the ratio of
    test images to training images to ``1 / n``.
    """
    groups = defaultdict(list)
    for (fold, seed), difference in differences.items():
        groups[fold if fold_count > 1 else seed].append(difference)
    samples = [float(np.mean(group)) for group in groups.values()]
    if len(samples) < 2:
        return samples[0] if samples else None, None
    correction = 1 / (fold_count - 1) if fold_count > 1 else 0
    standard_error = math.sqrt((1 / len(samples) + correction) * np.var(samples, ddof=1))
    return float(np.mean(samples)), float(stats.t.ppf(0.975, len(samples) - 1) * standard_error)
