# HSL with DenseCL's recipe: tools/dist_train.sh configs/hsl_r50.py 4
_base_ = '_base_/momentum_contrast.py'

model = dict(
    type='HSL',
    head=dict(type='HSLReconstructionHead', in_channels=2048),
    temperature=0.2,
    dense_weight=1.0,
    reconstruction_weight=2.0,
    stretch_seconds=0,  # as published: all other frames are contrastive negatives
)
