"""Recipe files for tests, which do not depend on the numbers in the shipped recipes."""

TINY_VIT_OVERRIDES = {
    'model.backbone.init_cfg': None,
    'model.backbone.embed_dim': 16,
    'model.backbone.depth': 3,
    'model.backbone.num_heads': 2,
    'model.backbone.out_indices': (0, 1, 2),
    'model.neck.in_channels': 48,
    'model.neck.out_channels': 16,
    'model.bbox_head.in_channels': 16,
    'model.bbox_head.feat_channels': 16,
    'model.test_cfg.score_thr': 0,
}
TINY_RECIPE = dict(
    step_scaling=dict(reference_images=1, exponent=0, min_factor=1, max_factor=1),
    time_scaling=dict(min_factor=0.5, max_factor=2),
    continued=dict(step_factor=0.5, lr_factor=0.25),
    pretrain=dict(method='fpsiam', steps=1, batch_size=4),
    teacher=dict(
        detector='dinov2_s',
        size=112,
        batch_size=4,
        steps=2,
        negatives_ratio=0.25,
        export=True,
        overrides=TINY_VIT_OVERRIDES,
    ),
    student=dict(
        detector='realtime_t',
        size=64,
        batch_size=4,
        steps=4,
        negatives_ratio=1,
        pseudo_labels_ratio=1,
        distillation=dict(loss_weight=4),
    ),
    # An untrained teacher's boxes pass these thresholds.
    pool_labels=dict(
        min_teacher_ap50=0,
        max_frames=8,
        flips=4,
        score_thr=0,
        ambiguous_thr=1,
        negative_thr=0,
        strict_thr=0,
        max_negatives_per_positive=3,
        min_sensitivity=0,
        max_missed_fraction=0.1,
        class_balance=0.5,
    ),
)


def write_recipe(path, **changes):
    """Write ``TINY_RECIPE``, in which each of ``changes`` updates a section, or is None."""
    sections = {
        name: None if changes.get(name, {}) is None else section | changes.get(name, {})
        for name, section in TINY_RECIPE.items()
    }
    path.write_text(''.join(f'{name} = {section!r}\n' for name, section in sections.items()))
    return path
