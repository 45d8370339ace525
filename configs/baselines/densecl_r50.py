_base_ = '../_base_/momentum_contrast.py'

model = dict(
    type='DenseCL',
    head=dict(type='ContrastiveHead', loss=dict(type='CrossEntropyLoss'), temperature=0.2),
)
