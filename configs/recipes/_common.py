# The settings that all recipes of `mmpolyp fit` share. docs/fit.md explains them.

# Each stage's steps are multiplied by (training images / reference_images) ** exponent.
step_scaling = dict(reference_images=700, exponent=0.55, min_factor=0.5, max_factor=4)
# With --from, the factors of the steps and of the learning rate.
continued = dict(step_factor=0.5, lr_factor=0.25)

# It runs with --pretrain, or with `method` from random weights.
pretrain = dict(
    method='hsl',
    steps=1500,
    batch_size=32,
    overrides={'param_scheduler.0.warmup': 0.5, 'param_scheduler.0.max_warmup_steps': 40},
)

# How the teacher labels the pool.
pool_labels = dict(
    min_teacher_ap50=0.3,  # on the validation split; a weaker teacher's labels are not used
    max_frames=20000,
    flips=4,
    score_thr=0.45,  # a box with a higher score is a pseudo-label
    ambiguous_thr=0.3,  # a frame is left out if another box has a higher score
    negative_thr=0.2,  # a frame with no higher score is a negative
    strict_thr=0.75,  # in a mostly negative pool, the thresholds rise until score_thr is this
    max_negatives_per_positive=3,
    # The pool gives no negatives unless the teacher finds this fraction of the validation lesion
    # frames. A negative must also score below all but max_missed_fraction of those frames.
    min_sensitivity=0.8,
    max_missed_fraction=0.1,
    class_balance=0.5,  # at 0 all frames are sampled equally often, and at 1 all classes
)
