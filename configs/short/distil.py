# Feature distillation from DINOv2, with the settings of fpsiam.py.
_base_ = 'fpsiam.py'

model = dict(
    _delete_=True,
    type='FeatureDistillation',
    data_preprocessor=_base_.model.data_preprocessor,
    backbone=_base_.model.backbone,
    teacher=dict(
        type='TimmViT',
        model_name='vit_small_patch14_dinov2',
        out_indices=(11,),
        init_cfg=dict(type='Pretrained', checkpoint='timm://vit_small_patch14_dinov2.lvd142m'),
    ),
)
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type='LoadFrame'), dict(type='ManyViews', views=[dict(size=128)])])
)
