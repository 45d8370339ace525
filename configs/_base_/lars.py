_base_ = 'pretrain.py'

optim_wrapper = dict(
    optimizer=dict(type='LARS', lr=0.3, momentum=0.9, weight_decay=1e-6),
    paramwise_cfg=dict(
        custom_keys={
            key: dict(decay_mult=0, lars_exclude=True) for key in ('bn', 'bias', 'downsample.1')
        }
    ),
)
param_scheduler = [dict(type='FractionLR', by_epoch=False, warmup=0.05)]
