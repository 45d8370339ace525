# The FPSiam paper's recipe, which is SimSiam's: tools/dist_train.sh configs/fpsiam_r50.py 4
_base_ = 'baselines/simsiam_r50.py'

model = dict(
    type='FPSiam',
    backbone=dict(out_indices=(0, 1, 2, 3)),
    neck=dict(_delete_=True, type='FPSiamNeck', pyramid_channels=256),
    head=dict(loss=dict(type='AdditiveCosineLoss', local_weight=0.5)),
)
