# Compares each method with a baseline that is fine-tuned from ImageNet weights.
_base_ = '../_base_/small_grid.py'

rows = dict(
    imagenet=dict(),
    fpsiam=dict(pretrain='short/fpsiam'),
    hsl=dict(pretrain='short/hsl'),
    threshold=dict(ppg=_base_.threshold),
    ppg=dict(ppg=_base_.ppg),
    hsl_ppg=dict(pretrain='short/hsl', ppg=_base_.ppg),
)
