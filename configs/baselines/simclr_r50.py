_base_ = '../_base_/lars.py'

model = dict(
    type='SimCLR',
    neck=dict(type='NonLinearNeck', in_channels=2048, hid_channels=2048, out_channels=128),
    head=dict(type='ContrastiveHead', loss=dict(type='CrossEntropyLoss'), temperature=0.1),
)
views = dict(type='TwoViews', size=224, scale=(0.08, 1.0), jitter=(0.8, 0.8, 0.8, 0.2))
train_dataloader = dict(dataset=dict(pipeline=[dict(type='LoadFrame'), views]))
