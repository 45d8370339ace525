# Compares PPG with its two ablations, on a multi-class dataset. Pass --fraction.
_base_ = '../_base_/small_grid.py'

rows = dict(
    labels_alone=dict(),
    threshold=dict(ppg=_base_.threshold),
    fifo=dict(ppg=dict(memory=dict(update='fifo'), **_base_.ppg)),
    ppg=dict(ppg=_base_.ppg),
)
