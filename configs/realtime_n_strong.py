# realtime_n with strong augmentation, for longer runs: rotation (of images with masks),
# copy-paste, and wider ranges of zoom and colour jitter.
_base_ = 'realtime_n.py'

train_pipeline = [
    dict(type='LoadLesions'),
    dict(type='LoadShrunkFrame', side=384),
    dict(type='RandomWarp', size=(256, 256), zoom=(0.5, 1.4), shift=0.05, rotate_prob=0.5),
    dict(type='PasteLesions', prob=0.4),
    dict(type='RandomLook', jitter=(0.4, 0.4, 0.4, 0.04)),
    dict(type='RandomVideoLook'),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
