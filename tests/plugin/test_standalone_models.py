"""Models that are built without a Runner, and so without a default registry scope."""

from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DefaultScope

import mmpolyp.plugin  # noqa: F401
from mmpolyp.utils.errors import MMPolypError

CONFIG_DIRECTORY = Path(__file__).parents[2] / 'configs'


def build_model(name):
    cfg = Config.fromfile(CONFIG_DIRECTORY / f'{name}.py')
    registry = pytest.importorskip(f'{cfg.default_scope}.registry')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DefaultScope, '_instance_dict', type(DefaultScope._instance_dict)())
        assert DefaultScope.get_current_instance() is None
        return registry.MODELS.build(cfg.model)


@pytest.mark.parametrize('name', ['realtime_n', 'centernet_r50'])
def test_detector_builds_without_default_scope(name):
    assert build_model(name).extract_feat(torch.zeros(2, 3, 64, 64))[0].shape[0] == 2


@pytest.mark.parametrize('name', ['short/fpsiam', 'short/hsl'])
def test_loss_rejects_view_count_other_than_two(name):
    model, batch = build_model(name), torch.zeros(2, 3, 64, 64)
    for inputs, view_count in ([batch], 1), (batch, 1), (list(batch), 1), ([batch] * 3, 3):
        with pytest.raises(MMPolypError, match=f'needs two views .* produces {view_count}'):
            model.loss(inputs, [])
