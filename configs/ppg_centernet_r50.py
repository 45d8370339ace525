_base_ = 'centernet_r50.py'

default_hooks = dict(
    ppg=dict(type='PPGHook', unlabelled='data/unlabelled', classifier='bbox_head.heatmap_head.2')
)
