"""Patches to the OpenMMLab entry points that take a config or a model: the Runner and mmdet's APIs.

Each enters the policy scope if its config or model uses a plugin component, and otherwise behaves
as it does upstream.
"""

import copy
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import mmdet.apis
import mmengine.runner
from mmengine.config import Config
from mmengine.dataset import InfiniteSampler
from mmengine.model import BaseModel, is_model_wrapper
from mmengine.runner import FlexibleRunner, Runner

from mmpolyp.plugin.compat.policy_scope import (
    enter_policy_scope,
    has_policy_flag,
    is_in_policy_scope,
    set_policy_flag,
    uses_plugin,
)
from mmpolyp.utils.errors import MMPolypError

# Functions that modify a config in place before a Runner is built from it, in the policy scope.
# A hook would run too late: the Runner builds the model before any hook or dataset.
CONFIG_STEPS: list[Callable[[Config], None]] = []
SCOPED_RUNNER_METHODS = (
    'train',
    'val',
    'test',
    'load_or_resume',
    'resume',
    'load_checkpoint',
    'save_checkpoint',
)

original_from_cfg = Runner.from_cfg.__func__
original_build_train_loop = Runner.build_train_loop
original_init_detector = mmdet.apis.init_detector


def suppress_meshgrid_warning() -> None:
    """Suppress torch's warning about mmdet's ``meshgrid`` calls, which users cannot act on."""
    warnings.filterwarnings('ignore', 'torch.meshgrid: in an upcoming release')


def from_cfg(cls: type, cfg: Any) -> Runner:
    """Build a Runner. In the policy scope, first apply ``CONFIG_STEPS`` to a copy of ``cfg``."""
    with enter_policy_scope(uses_plugin(cfg)):
        if is_in_policy_scope():
            cfg = copy.deepcopy(cfg if isinstance(cfg, Config) else Config(cfg))
            for step in CONFIG_STEPS:
                step(cfg)
        return original_from_cfg(cls, cfg)


def wrap_runner_init(original_init: Callable[..., None]) -> Callable[..., None]:
    """Wrap a Runner's ``__init__`` to flag the Runner and its model if built in policy scope."""

    @wraps(original_init)
    def init_runner(runner: Runner, *args: Any, **kwargs: Any) -> None:
        with enter_policy_scope(uses_plugin([args, kwargs])):
            original_init(runner, *args, **kwargs)
            if is_in_policy_scope():
                suppress_meshgrid_warning()
                set_policy_flag(runner)
                model = runner.model
                if not isinstance(model, dict):  # a FlexibleRunner builds it later
                    set_policy_flag(model.module if is_model_wrapper(model) else model)

    return init_runner


def wrap_in_policy_scope(function: Callable[..., Any], predicate: Callable[..., bool]) -> Any:
    """Wrap ``function`` to run in the policy scope when ``predicate`` is true of its arguments."""

    @wraps(function)
    def call_in_scope(*args: Any, **kwargs: Any) -> Any:
        with enter_policy_scope(predicate(*args, **kwargs)):
            return function(*args, **kwargs)

    return call_in_scope


def is_plugin_runner(runner: Runner, *args: Any, **kwargs: Any) -> bool:
    """Return whether ``runner`` was built in the policy scope, or has a plugin hook."""
    return has_policy_flag(runner) or uses_plugin(runner.hooks)


def has_plugin_argument(*args: Any, **kwargs: Any) -> bool:
    """Return whether any config or model among the arguments uses a plugin component."""
    return uses_plugin([args, kwargs])


def build_train_loop(runner: Runner, loop: Any) -> Any:
    """Build the training loop and, in the policy scope, require at least one full batch.

    With ``drop_last`` and fewer images than a batch, mmengine runs every epoch without a step.
    """
    loop = original_build_train_loop(runner, loop)
    loader = loop.dataloader
    if not (is_in_policy_scope() or is_plugin_runner(runner)):
        return loop
    if loader.drop_last and not isinstance(loader.sampler, InfiniteSampler):
        image_count, total_batch_size = len(loader.dataset), loader.batch_size * runner.world_size
        if image_count < total_batch_size:
            source = getattr(loader.dataset, 'source', 'the training set')
            raise MMPolypError(
                f'{source}: {image_count} images are fewer than one batch of {total_batch_size}; '
                'lower train_dataloader.batch_size'
            )
    return loop


@wraps(original_init_detector)
def init_detector(config: Any, *args: Any, **kwargs: Any) -> Any:
    """Call mmdet's ``init_detector``, in the policy scope if ``config`` uses the plugin."""
    if isinstance(config, str | Path):
        config = Config.fromfile(config)
    with enter_policy_scope(uses_plugin(config)):
        return original_init_detector(config, *args, **kwargs)


def init_weights(model: BaseModel) -> None:
    """Initialise a model's weights, in the policy scope if it uses the plugin.

    This covers models that are initialised without a Runner.
    """
    with enter_policy_scope(uses_plugin(model)):
        super(BaseModel, model).init_weights()


Runner.from_cfg = classmethod(from_cfg)
Runner.build_train_loop = build_train_loop
for runner_class in (Runner, FlexibleRunner):
    runner_class.__init__ = wrap_runner_init(runner_class.__init__)
    for method_name in SCOPED_RUNNER_METHODS:
        method = getattr(runner_class, method_name)
        setattr(runner_class, method_name, wrap_in_policy_scope(method, is_plugin_runner))
BaseModel.init_weights = init_weights
mmengine.runner.load_checkpoint = wrap_in_policy_scope(
    mmengine.runner.load_checkpoint, has_plugin_argument
)
mmdet.apis.init_detector = mmdet.apis.inference.init_detector = init_detector
mmdet.apis.DetInferencer._init_model = wrap_in_policy_scope(
    mmdet.apis.DetInferencer._init_model, has_plugin_argument
)
