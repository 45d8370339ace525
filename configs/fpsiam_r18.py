_base_ = 'fpsiam_r50.py'

model = dict(backbone=dict(depth=18, init_cfg=dict(checkpoint='timm://resnet18.tv_in1k')))
