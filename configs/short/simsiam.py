# SimSiam with the settings of fpsiam.py, as its baseline.
_base_ = 'fpsiam.py'

model = dict(
    type='SimSiam',
    backbone=dict(out_indices=(3,)),
    neck=dict(
        _delete_=True,
        type='NonLinearNeck',
        in_channels=512,
        hid_channels=512,
        out_channels=512,
        num_layers=3,
        with_last_bn_affine=False,
    ),
    head=dict(loss=dict(_delete_=True, type='CosineSimilarityLoss')),
)
