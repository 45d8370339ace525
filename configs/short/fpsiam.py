# FPSiam for runs of minutes: small views, narrow heads and the Muon optimiser.
# `fit` and `compare` use it.
_base_ = '../fpsiam_r18.py'

model = dict(
    backbone=dict(frozen_stages=2),
    neck=dict(pyramid_channels=128, hid_channels=512, out_channels=512),
    head=dict(predictor=dict(in_channels=512, hid_channels=128, out_channels=512)),
)
train_dataloader = dict(
    batch_size=32,
    sampler=dict(_delete_=True, type='VideoBalancedSampler'),
    dataset=dict(pipeline=[dict(type='LoadFrame'), dict(type='TwoViews', size=128)]),
)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='MuonAdamW', lr=2e-3, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={'backbone': dict(lr_mult=0.1)}),
)
auto_scale_lr = dict(enable=False)
