_base_ = ['mmdet::_base_/models/faster-rcnn_r50_fpn.py', '_base_/detection.py']

model = dict(backbone=_base_.resnet50, roi_head=dict(bbox_head=dict(num_classes=1)))
