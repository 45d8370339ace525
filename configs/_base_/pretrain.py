# The base of all pre-training configs: ResNet-50 from ImageNet weights, 200 epochs, and 64 images
# on each of 4 GPUs.
_base_ = 'runtime.py'
default_scope = 'mmpretrain'

model = dict(
    data_preprocessor=dict(type='SelfSupDataPreprocessor', **_base_.pixels),
    backbone=dict(
        type='ResNet',
        depth=50,
        out_indices=(3,),
        norm_cfg=dict(type='SyncBN'),
        init_cfg=dict(type='Pretrained', checkpoint='timm://resnet50.tv_in1k', strict=True),
    ),
)
train_dataloader = dict(
    batch_size=64,
    num_workers='auto',
    drop_last=True,
    pin_memory=False,
    sampler=dict(type='VideoBalancedSampler', balance=0),  # as published: each frame once per epoch
    collate_fn=dict(type='default_collate'),
    dataset=dict(
        type='FrameDataset',
        data_root='data/unlabelled',
        pipeline=[dict(type='LoadFrame'), dict(type='TwoViews', size=224)],
    ),
)
train_cfg = dict(type='FastTrainLoop', max_epochs=200)
param_scheduler = [dict(type='FractionLR', by_epoch=False)]
auto_scale_lr = dict(enable=True, base_batch_size=256)
env_cfg = dict(cudnn_benchmark=True)
