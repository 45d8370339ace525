_base_ = 'faster_rcnn_r50.py'

model = dict(
    backbone=dict(_delete_=True, **_base_.mobilenetv2), neck=dict(in_channels=[24, 32, 96, 320])
)
sync_bn = 'torch'
