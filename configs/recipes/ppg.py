# PPG: the detector labels the pool itself, in several rounds, and prototypes filter its labels.
_base_ = '_common.py'

student = dict(
    detector='realtime_t',
    size=256,
    max_size=448,  # for small lesions
    batch_size=16,
    steps=8000,
    negatives_ratio=0.5,
    ppg=dict(
        warmup=1 / 3,
        rounds=4,
        ratio=0.5,
        extensions=dict(strict_thr=0.75, class_balance=0.5, top_up=True),
    ),
)
