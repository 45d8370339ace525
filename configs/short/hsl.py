# HSL for runs of minutes. The momentum encoder is updated faster, to suit the short schedule.
_base_ = '../hsl_r50.py'

model = dict(
    backbone=dict(frozen_stages=2),
    queue_len=4096,
    momentum=0.01,
    stretch_seconds=10,
    neck=dict(hid_channels=256),
    head=dict(hid_channels=128),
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
