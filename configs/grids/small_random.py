# Compares the pre-training methods with random initialisation, without ImageNet weights.
_base_ = '../_base_/small_grid.py'

# No stage is frozen, and the backbone uses the full learning rate.
options = {
    'model.backbone.frozen_stages': -1,
    'optim_wrapper.paramwise_cfg.custom_keys': dict(_delete_=True),
}
defaults = dict(imagenet=False, options=options)
rows = dict(
    random=dict(),
    simsiam=dict(pretrain='short/simsiam'),
    fpsiam=dict(pretrain='short/fpsiam'),
    hsl=dict(pretrain='short/hsl'),
)
