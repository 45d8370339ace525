_base_ = 'faster_rcnn_r50.py'

default_hooks = dict(
    ppg=dict(type='PPGHook', unlabelled='data/unlabelled', classifier='roi_head.bbox_head.fc_cls')
)
