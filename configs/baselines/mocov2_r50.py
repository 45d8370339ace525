_base_ = 'densecl_r50.py'

model = dict(type='MoCo', neck=dict(type='MoCoV2Neck'))
