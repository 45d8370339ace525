# HSL followed by PPG, with both of that paper's detectors. Their channel counts are reduced so that
# they train in minutes on a CPU.
resnet18 = {
    'model.backbone.depth': 18,
    'model.backbone.frozen_stages': 1,
    'model.backbone.init_cfg.checkpoint': 'timm://resnet18.tv_in1k',
    'train_dataloader.batch_size': 4,
    'train_dataloader.num_workers': 0,
    'optim_wrapper.optimizer': dict(_delete_=True, type='AdamW', lr=3e-4),
    'auto_scale_lr.enable': False,
}
defaults = dict(
    size=160,
    steps=200,
    options=resnet18,
    pretrain='short/hsl',
    pretrain_steps=20,
    pretrain_options={'train_dataloader.num_workers': 0},
    ppg=dict(warmup=0.7, rounds=1, extensions=dict(flips=False)),
)
thin = {
    'model.neck.in_channels': [64, 128, 256, 512],
    'model.neck.out_channels': 64,
    'model.rpn_head': dict(in_channels=64, feat_channels=64),
    'model.roi_head.bbox_roi_extractor.out_channels': 64,
    'model.roi_head.bbox_head': dict(in_channels=64, fc_out_channels=256),
    'model.train_cfg.rcnn.sampler.num': 64,
    'model.test_cfg.rpn.max_per_img': 100,
}
narrow = {'model.neck': dict(in_channels=512, num_deconv_filters=(128, 64, 64))}
rows = dict(
    faster_rcnn=dict(detector='faster_rcnn_r50', options=thin),
    centernet=dict(detector='centernet_r50', options=narrow),
)
