_base_ = '../_base_/lars.py'

mlp = dict(
    type='NonLinearNeck', hid_channels=4096, out_channels=256, with_bias=True, with_last_bn=False
)
model = dict(
    type='BYOL',
    base_momentum=0.01,
    neck=dict(in_channels=2048, **mlp),
    head=dict(
        type='LatentPredictHead',
        predictor=dict(in_channels=256, with_avg_pool=False, **mlp),
        loss=dict(type='CosineSimilarityLoss'),
    ),
)
# BYOL's views are asymmetric: the first is always blurred, and only the second is solarised.
views = [
    dict(size=224, scale=(0.08, 1.0), jitter=(0.4, 0.4, 0.2, 0.1), blur_prob=1.0),
    dict(
        size=224, scale=(0.08, 1.0), jitter=(0.4, 0.4, 0.2, 0.1), blur_prob=0.1, solarize_prob=0.2
    ),
]
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type='LoadFrame'), dict(type='ManyViews', views=views)])
)
