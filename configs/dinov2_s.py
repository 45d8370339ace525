# The large detector, and fit's teacher: DINOv2's ViT-S/14 with the real-time detectors' head, at
# 336 px. The input size must be a multiple of 56.
_base_ = 'realtime_t.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='TimmViT',
        model_name='vit_small_patch14_dinov2',
        out_indices=(5, 8, 11),
        drop_path_rate=0.1,
        init_cfg=dict(type='Pretrained', checkpoint='timm://vit_small_patch14_dinov2.lvd142m'),
    ),
    neck=dict(_delete_=True, type='ViTPyramid', in_channels=3 * 384, out_channels=128),
    bbox_head=dict(
        in_channels=128,
        feat_channels=128,
        stacked_convs=1,
        anchor_generator=dict(strides=[14, 28, 56]),
    ),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1]['side'] = 504
train_pipeline[2]['size'] = test_pipeline[1]['scale'] = (336, 336)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

# Layer-wise learning rate decay, from the last of the 12 blocks to the first.
optim_wrapper = dict(
    optimizer=dict(lr=2e-3),
    paramwise_cfg=dict(
        custom_keys={
            'backbone': dict(lr_mult=0.08),
            **{
                f'backbone.timm_model.model.blocks.{index}.': dict(
                    lr_mult=round(0.08 * 0.85 ** (11 - index), 4)
                )
                for index in range(12)
            },
        }
    ),
)
