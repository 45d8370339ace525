# The base of all detection configs. It reads data/labelled/{train,val,test}.json; pass
# --cfg-options labelled=DIR for another directory.
# Every num_classes is set from the categories of the training file.
_base_ = 'runtime.py'
default_scope = 'mmdet'
labelled = None

train_pipeline = [
    dict(type='LoadFrame'),
    dict(type='LoadAnnotations'),
    dict(type='ResizePicture', scale=(480, 480), keep_ratio=True),
    dict(type='RandomFlip', prob=0.5),
    dict(type='PackDetInputs'),
]
test_pipeline = [
    dict(type='LoadFrame'),
    dict(type='ResizePicture', scale=(480, 480), keep_ratio=True),
    dict(type='LoadAnnotations'),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=True),
    collate_fn=dict(type='pseudo_collate'),
    dataset=dict(
        type='LesionDataset', ann_file='data/labelled/train.json', pipeline=train_pipeline
    ),
)
val_dataloader = dict(
    batch_size=1,  # padding to a batch's largest image would change the boxes
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='LesionDataset',
        ann_file='data/labelled/val.json',
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = {
    **val_dataloader,
    'dataset': {**val_dataloader['dataset'], 'ann_file': 'data/labelled/test.json'},
}
val_evaluator = dict(type='LesionMetric')
test_evaluator = dict(type='LesionMetric')
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
visualizer = dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')])

# The FPSiam paper's fine-tuning recipe: mmdet's 1x schedule, with 2 images on each of 4 GPUs.
train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=12, val_interval=1)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.002, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(
        type='FractionLR',
        by_epoch=False,
        warmup=0.1,
        max_warmup_steps=500,
        milestones=(8 / 12, 11 / 12),
    )
]
auto_scale_lr = dict(enable=True, base_batch_size=8)

resnet50 = dict(
    type='ResNet',
    depth=50,
    num_stages=4,
    style='pytorch',
    frozen_stages=0,
    norm_cfg=dict(type='SyncBN'),
    norm_eval=False,
    init_cfg=dict(type='Pretrained', checkpoint='timm://resnet50.tv_in1k', strict=True),
)
mobilenetv2 = dict(
    type='TimmBackbone',
    model_name='mobilenetv2_100',
    frozen_stages=0,
    init_cfg=dict(type='Pretrained', checkpoint='timm://mobilenetv2_100.ra_in1k'),
)
