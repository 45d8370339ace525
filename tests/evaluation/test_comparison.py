import csv
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from helpers.scored_sets import build_dataset, generate_random_dataset, run_cocoeval
from mmpolyp.evaluation.comparison import tables, writer
from mmpolyp.evaluation.comparison.runs import (
    FALSE_POSITIVE_RATES,
    ModelCost,
    RunMetrics,
    sample_curves,
)
from mmpolyp.evaluation.comparison.summary import compute_paired_interval, summarise_runs
from mmpolyp.evaluation.metrics import measure
from mmpolyp.utils.files import read_json

COST = ModelCost(2_500_000, 40.0, 'a CPU')
MARKUP = r'=a|b <u>*c*</u> $x^$ 5% & \d'


def summarise_values(values_by_method, metric_name='AP'):
    runs = [
        RunMetrics(method, 0, seed, {metric_name: value})
        for method, values in values_by_method.items()
        for seed, value in enumerate(values)
    ]
    return summarise_runs(runs, [metric_name], dict.fromkeys(values_by_method, COST))


@pytest.mark.parametrize(
    ('name', 'expected_conclusion'), [('AP', 'better'), ('frame_false_positive_rate', 'worse')]
)
def test_difference_matches_paired_t_test(name, expected_conclusion):
    values = {'base': [0.3, 0.4, 0.5], 'higher': [0.33, 0.42, 0.53], 'noisy': [0.35, 0.36, 0.52]}
    _, higher, noisy = (row.metrics[name] for row in summarise_values(values, name).summaries)
    low, high = stats.ttest_rel(values['higher'], values['base']).confidence_interval()
    interval = [higher.difference - higher.margin, higher.difference + higher.margin]
    assert interval == pytest.approx([100 * low, 100 * high])
    assert (higher.conclusion, noisy.conclusion) == (expected_conclusion, 'within noise')


def test_interval_over_correlated_folds_has_nominal_coverage():
    fold_count, seed_count, trial_count = 5, 3, 600
    rng, covered_count, naive_count = np.random.default_rng(0), 0, 0
    for _ in range(trial_count):
        # Shared training images correlate the folds by 1 / fold_count. The true difference is 0.
        fold_effects = rng.normal() + np.sqrt(fold_count - 1) * rng.normal(size=(fold_count, 1))
        differences = fold_effects + 0.3 * rng.normal(size=(fold_count, seed_count))
        mean, margin = compute_paired_interval(dict(np.ndenumerate(differences)), fold_count)
        covered_count += abs(mean) <= margin
        naive_margin = 2.145 * differences.std(ddof=1) / np.sqrt(differences.size)  # t(14)
        naive_count += abs(mean) <= naive_margin
    assert covered_count / trial_count == pytest.approx(0.95, abs=0.025)
    assert naive_count / trial_count < 0.65


def test_sampled_curves_match_references():
    ground_truth, results = generate_random_dataset(0)
    precision = run_cocoeval(ground_truth, results).eval['precision'][0, :, :, 0, -1].mean(1)
    curves = sample_curves(measure(ground_truth, results, resamples=0).metrics)
    assert curves['precision'] == pytest.approx(precision, abs=2e-4)

    ground_truth, results = build_dataset('HHmF')
    results[1]['score'], results[2]['score'] = 0.5, 0.7  # the second lesion, the false positive
    curves = sample_curves(measure(ground_truth, results, resamples=0).metrics)
    expected = np.where(FALSE_POSITIVE_RATES < 0.25, 1 / 3, 2 / 3)
    assert curves['sensitivity'] == pytest.approx(expected, abs=1e-4)


def test_tables_keep_names_as_text():
    comparison = summarise_values({'[a]--b_c': [0.5, 0.6], MARKUP: [0.4, 0.4]})
    html = MarkdownIt().enable('table').render(tables.format_markdown_table(comparison))
    cells = [cell.text for cell in ElementTree.fromstring(html).findall('.//tr[2]/td')]
    assert cells[:4] == [MARKUP, '2', '40.0 ± 0.0', '-15.0 ± 63.5']
    assert cells[4:] == ['within noise', '2.50', '40.0']

    _, row = csv.DictReader(tables.format_csv_table(comparison).splitlines())
    assert (row['method'], float(row['difference'])) == (f"'{MARKUP}", pytest.approx(-15))

    lines = tables.format_latex_table(comparison, ['a\nb']).splitlines()
    assert lines[0] == r'% a\nb' and lines[5].startswith(r'{[}a]-{}-b\_c & 2 & 55.0 $\pm$ 7.1')
    assert lines[6].startswith(
        r'=a\textbar{}b \textless{}u\textgreater{}{*}c{*}\textless{}/u\textgreater{} '
        r'\$x\textasciicircum{}\$ 5\% \& \textbackslash{}d & 2 & 40.0 $\pm$ 0.0 & $-$15.0'
    )


def test_figures_name_each_method_and_outdated_ones_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, 'FIGURE_FORMATS', ['svg'])
    monkeypatch.setitem(writer.figures.STYLE, 'svg.fonttype', 'none')
    curves = sample_curves(measure(*build_dataset('HHmF'), resamples=0).metrics)
    costs = {'_base': COST, MARKUP: COST}
    runs = [
        RunMetrics(method, 0, 0, {'AP': fraction / 2}, 'test', fraction, curves)
        for method, fraction in [('_base', 0.5), (MARKUP, 0.5), ('_base', 1)]
    ]
    writer.write_comparison(tmp_path, summarise_runs(runs, ['AP'], costs), 0.3)
    for name in writer.FIGURE_PLOTTERS:
        assert set(costs) <= set(ElementTree.parse(tmp_path / f'{name}.svg').getroot().itertext())
    summaries = read_json(tmp_path / 'comparison.json')['summary']
    assert [(row['fraction'], row['mean']) for row in summaries] == [(0.5, 25), (0.5, 25), (1, 50)]

    table = writer.write_comparison(
        tmp_path, summarise_runs([RunMetrics('_base', 0, 0, {})], ['AP'], {'_base': COST}), 0.3
    )
    assert 'n/a' in table and not list(tmp_path.glob('*.svg'))
