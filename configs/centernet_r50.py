_base_ = '_base_/detection.py'

model = dict(
    type='CenterNet',
    _scope_='mmdet',  # allows building the model without a Runner
    data_preprocessor=dict(type='DetDataPreprocessor', pad_size_divisor=32, **_base_.pixels),
    backbone=dict(out_indices=(3,), **_base_.resnet50),
    neck=dict(
        type='CTResNetNeck',
        in_channels=2048,
        num_deconv_filters=(256, 128, 64),
        num_deconv_kernels=(4, 4, 4),
        use_dcn=False,  # deformable convolution needs a compiled mmcv
    ),
    bbox_head=dict(type='CenterNetHead', num_classes=1, in_channels=64, feat_channels=64),
    test_cfg=dict(topk=100, local_maximum_kernel=3, max_per_img=100),
)
optim_wrapper = dict(clip_grad=dict(max_norm=35))
