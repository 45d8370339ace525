_base_ = 'pretrain.py'

model = dict(
    queue_len=65536,
    momentum=0.001,
    backbone=dict(norm_cfg=dict(type='BN')),  # shuffled BN, as in MoCo, instead of SyncBN
    neck=dict(type='DenseCLNeck', in_channels=2048, hid_channels=2048, out_channels=128),
)
optim_wrapper = dict(optimizer=dict(type='SGD', lr=0.03, momentum=0.9, weight_decay=1e-4))
