# For minutes of a CPU: the smallest detector, without the pool.
_base_ = '_common.py'

time_scaling = dict(min_factor=0.5, max_factor=3)  # of the steps, with --minutes
pretrain = dict(steps=400)
student = dict(
    detector='realtime_n',
    size=256,
    min_size=160,  # if --minutes allows less than min_factor of the steps
    max_size=448,  # for small lesions
    batch_size=16,
    steps=1500,
    negatives_ratio=0.25,
    overrides={'param_scheduler.0.warmup': 0.5, 'param_scheduler.0.max_warmup_steps': 40},
)
