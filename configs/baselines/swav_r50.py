_base_ = '../_base_/pretrain.py'

model = dict(
    type='SwAV',
    neck=dict(type='SwAVNeck', in_channels=2048, hid_channels=2048, out_channels=128),
    head=dict(type='SwAVHead', loss=dict(type='SwAVLoss', feat_dim=128, num_crops=[2, 6])),
)
large = dict(size=224, scale=(0.14, 1.0), jitter=(0.8, 0.8, 0.8, 0.2))
small = dict(size=96, scale=(0.05, 0.14), jitter=(0.8, 0.8, 0.8, 0.2))
train_dataloader = dict(
    dataset=dict(
        pipeline=[dict(type='LoadFrame'), dict(type='ManyViews', views=2 * [large] + 6 * [small])]
    )
)
optim_wrapper = dict(optimizer=dict(type='LARS', lr=0.6, momentum=0.9, weight_decay=1e-6))
custom_hooks = [
    dict(
        type='SwAVHook',
        priority='VERY_HIGH',
        batch_size=64,
        epoch_queue_starts=15,
        queue_length=3840,
        frozen_layers_cfg=dict(prototypes=5005),
    )
]
find_unused_parameters = True
