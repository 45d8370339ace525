_base_ = ['mmdet::_base_/models/retinanet_r50_fpn.py', '_base_/detection.py']

model = dict(backbone=_base_.resnet50, bbox_head=dict(num_classes=1))
