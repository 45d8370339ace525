# The smallest real-time detector: MobileNetV4, a 48-channel FPN and RTMDet's head, at 256 px.
_base_ = '_base_/detection.py'

width = 48
layers = dict(norm_cfg=dict(type='BN'), act_cfg=dict(type='ReLU'))
model = dict(
    type='RTMDet',
    _scope_='mmdet',  # allows building the model without a Runner
    data_preprocessor=dict(type='DetDataPreprocessor', **_base_.pixels),
    backbone=dict(
        type='TimmBackbone',
        model_name='mobilenetv4_conv_small',
        out_indices=(1, 2, 3),
        frozen_stages=1,
        init_cfg=dict(
            type='Pretrained', checkpoint='timm://mobilenetv4_conv_small.e2400_r224_in1k'
        ),
    ),
    neck=dict(
        type='FPN',
        in_channels=[64, 96, 960],
        out_channels=width,
        num_outs=4,
        add_extra_convs='on_output',
        **layers,
    ),
    bbox_head=dict(
        type='BatchedRTMDetHead',
        num_classes=1,
        in_channels=width,
        feat_channels=width,
        stacked_convs=1,
        share_conv=False,
        exp_on_reg=True,
        with_objectness=False,
        anchor_generator=dict(type='MlvlPointGenerator', offset=0.5, strides=[8, 16, 32, 64]),
        bbox_coder=dict(type='DistancePointBBoxCoder'),
        loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True),
        loss_bbox=dict(type='StaticGIoULoss', loss_weight=2.0),
        **layers,
    ),
    train_cfg=dict(
        assigner=dict(type='DynamicSoftLabelAssigner', topk=13), allowed_border=-1, pos_weight=-1
    ),
    test_cfg=dict(
        nms_pre=300,
        score_thr=0.01,
        nms=dict(type='nms', iou_threshold=0.5),
        vote_iou=0.7,
        max_per_img=100,
    ),
    use_syncbn=False,
)

train_pipeline = [
    dict(type='LoadAnnotations'),
    dict(type='LoadShrunkFrame', side=384),
    dict(type='RandomWarp', size=(256, 256), zoom=(0.7, 1.3), shift=0.05),
    dict(type='RandomLook', jitter=(0.2, 0.2, 0.2, 0.02)),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadFrame'),
    dict(type='ResizePicture', scale=(256, 256), keep_ratio=False),
    dict(type='LoadAnnotations'),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(batch_size=16, num_workers='auto', dataset=dict(pipeline=train_pipeline))
val_dataloader = dict(batch_size=8, num_workers='auto', dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader

train_cfg = dict(type='FastTrainLoop', max_epochs=60, val_interval=10)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type='MuonAdamW', lr=4e-3, weight_decay=0.05),
    paramwise_cfg=dict(
        norm_decay_mult=0, bias_decay_mult=0, custom_keys={'backbone': dict(lr_mult=0.3)}
    ),
)
param_scheduler = [dict(type='FractionLR', by_epoch=False, warmup=0.05)]
auto_scale_lr = dict(enable=False)  # Muon's step size does not scale with the batch size
