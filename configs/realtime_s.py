# The largest real-time detector: ResNet-18, a PAFPN and a deeper head, at 320 px.
_base_ = 'realtime_n.py'

model = dict(
    backbone=dict(
        model_name='resnet18', frozen_stages=0, init_cfg=dict(checkpoint='timm://resnet18.tv_in1k')
    ),
    neck=dict(type='PAFPN', in_channels=[128, 256, 512], out_channels=96),
    bbox_head=dict(in_channels=96, feat_channels=96, stacked_convs=2),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1]['side'] = 480
train_pipeline[2]['size'] = test_pipeline[1]['scale'] = (320, 320)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
