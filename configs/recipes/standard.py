# For hours of a CPU. A DINOv2 teacher is trained only to label a pool.
_base_ = '_common.py'

time_scaling = dict(min_factor=0.5, max_factor=2)  # of the steps, with --minutes
teacher = dict(detector='dinov2_s', size=224, batch_size=16, steps=1500, negatives_ratio=0.25)
student = dict(
    detector='realtime_t',
    size=256,
    max_size=448,  # for small lesions
    batch_size=24,
    steps=8000,
    negatives_ratio=1,
    pseudo_labels_ratio=1,
)
