"""Policy: ``auto_scale_lr`` counts gradient accumulation in the batch size.

mmengine averages the gradients of ``accumulative_counts`` batches, but scales the learning rate as
if a step had one batch.
"""

from mmengine.optim import OptimWrapper
from mmengine.runner import Runner

from mmpolyp.plugin.compat.policy_scope import make_scoped_patch

original_scale_lr = Runner.scale_lr


def scale_lr(
    runner: Runner, optim_wrapper: OptimWrapper, auto_scale_lr: dict | None = None
) -> None:
    """Call ``Runner.scale_lr``, with ``base_batch_size`` divided among the accumulated batches."""
    batch_count = getattr(optim_wrapper, '_accumulative_counts', 1)
    if batch_count > 1 and auto_scale_lr and 'base_batch_size' in auto_scale_lr:
        base_batch_size = auto_scale_lr['base_batch_size'] / batch_count
        auto_scale_lr = {**auto_scale_lr, 'base_batch_size': base_batch_size}
    original_scale_lr(runner, optim_wrapper, auto_scale_lr)


Runner.scale_lr = make_scoped_patch(scale_lr, original_scale_lr)
