import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from mmengine.registry import MODELS, DefaultScope
from mmpretrain.structures import DataSample

from helpers.references import get_upstream_path
from helpers.training import build_tiny_config, run_training
from mmpolyp.plugin.hsl.info_nce import compute_info_nce
from mmpolyp.plugin.hsl.key_queue import KeyQueue
from mmpolyp.training.configs import load_config


def compute_reference_info_nce(q, positive, negatives, tau=0.2):
    numerator = torch.exp(q @ positive / tau)
    return -torch.log(numerator / (numerator + torch.exp(negatives @ q / tau).sum()))


@pytest.mark.parametrize('negative_count', [0, 5, 200_000])  # the last needs three chunks
def test_chunked_info_nce_matches_reference_value_and_gradient(negative_count):
    q, positive = F.normalize(torch.randn(2, 3, 4, 8, dtype=torch.float64), dim=3)
    negatives = F.normalize(torch.randn(negative_count, 8).double())
    mask = torch.rand(3, negative_count) < 0.7
    q.requires_grad_()
    terms = [
        compute_reference_info_nce(q[n, s], positive[n, s], negatives[mask[n]])
        for n in range(3)
        for s in range(4)
    ]
    losses = compute_info_nce(q, positive, negatives, mask, 0.2), torch.stack(terms).mean()
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, q)) for loss in losses))


def test_info_nce_saves_no_logits_for_backward():
    q = F.normalize(torch.randn(2, 49, 16), dim=2).requires_grad_()
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        compute_info_nce(
            q, q.detach(), F.normalize(torch.randn(4096, 16)), torch.ones(2, 4096) > 0, 0.2
        )
    assert max(sizes) == q.numel()


def test_total_loss_matches_paper(labelled, tmp_path):
    cfg = build_tiny_config(
        'hsl_r50', labelled, tmp_path, {'model.dense_weight': 0.7, 'model.stretch_seconds': 10}
    )
    model = MODELS.build({**cfg.model, '_scope_': 'mmpretrain'}).eval()
    keys = F.normalize(torch.randn(2, 5, 128), dim=2)
    # Video 0 inside and outside stretch_seconds, and three other videos.
    model.queue.push(keys, torch.tensor([[0, 9.0], [0, 11], [5, 0], [6, 0], [1, 0]]).double(), 10)
    negative_indices = [[1, 2, 3, 4], [0, 1, 2, 3]]
    x1, x2 = torch.randn(2, 2, 3, 64, 64)
    samples = [DataSample(metainfo=dict(video=video, time=0.0)) for video in (0, 1)]
    total, _ = model.parse_losses(model.loss([x1, x2], samples))

    f1, f2 = model.backbone(x1)[0], model.backbone(x2)[0]  # the momentum copy starts equal
    (q, r, _), (k, t, _) = ([F.normalize(v) for v in model.neck([f])] for f in (f1, f2))
    expected = 0
    for n in range(2):
        expected += compute_reference_info_nce(q[n], k[n], keys[0, negative_indices[n]]) / 2
        for s in range(4):
            y, x = divmod(s, 2)
            match = F.cosine_similarity(f1[n, :, y, x, None], f2[n].flatten(1), dim=0).argmax()
            negatives = keys[1, negative_indices[n]]
            expected += 0.7 * compute_reference_info_nce(r[n, :, s], t[n, :, match], negatives) / 8
            for f, view in ((f1, x1), (f2, x2)):
                patch = model.head.layers(f[n, :, y, x, None, None]).view(3, 32, 32)
                target = view[n, :, 32 * y : 32 * y + 32, 32 * x : 32 * x + 32]
                expected += 2 * ((patch - target) ** 2).mean() / 16
    torch.testing.assert_close(total, expected)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 12))
def test_queue_keeps_latest_keys_for_any_batch_size(batch_sizes, pool_size):
    queue, pushed_count = KeyQueue(7, 1), 0
    for size in batch_sizes:
        key_ids = torch.arange(pushed_count, pushed_count + size).float()
        queue.push(key_ids.expand(2, -1)[..., None], torch.zeros(size, 2).double(), pool_size)
        pushed_count += size
    keys, [mask] = queue.get_negatives(torch.ones(1, 2), 0, pool_size)
    assert sorted(keys[0, mask, 0].tolist()) == list(range(pushed_count))[-min(7, pool_size) :]


def test_trains_when_batch_size_does_not_divide_queue_length(labelled, tmp_path):
    model = run_training(
        build_tiny_config('hsl_r50', labelled, tmp_path, {'train_dataloader.batch_size': 3})
    ).model
    assert model.queue.pushed == 12
    assert set(model.queue.origins[:, 0].tolist()) == {0, 1}
    assert not model.encoder_k.module[0].conv1.weight.equal(model.backbone.conv1.weight)


@pytest.mark.parametrize(
    'base',
    [
        'mmselfsup/configs/selfsup/densecl/densecl_resnet50_8xb32-coslr-200e_in1k.py',
        'mmpretrain/configs/densecl/densecl_resnet50_8xb32-coslr-200e_in1k.py',
    ],
)
def test_accepts_upstream_densecl_configs(base):
    """mmselfsup writes the momentum as 0.999, and mmpretrain as 0.001."""
    scope, _, path = base.partition('/')
    pytest.importorskip(scope)
    options = {'type': 'HSL', 'head.temperature': 0.1, 'loss_lambda': 0.75, 'queue_len': 8}
    options |= {'backbone.depth': 18, 'backbone.base_channels': 4, 'neck.in_channels': 32}
    cfg = load_config(
        get_upstream_path(scope, path), {f'model.{key}': value for key, value in options.items()}
    )
    with DefaultScope.overwrite_default_scope(scope):
        model = MODELS.build({**cfg.model, '_scope_': scope})
    assert model.encoder_k.momentum == pytest.approx(0.001)
    assert (model.temperature, model.dense_weight) == (0.1, 3)
    assert model.head(torch.zeros(1, 32, 2, 2)).shape == (1, 3, 64, 64)
