# Between realtime_n and realtime_s, for runs of 1,500 steps or more: realtime_n's backbone with a
# PAFPN, a deeper head, the Alpha-IoU loss for accurate boxes, and stronger augmentation.
_base_ = 'realtime_n.py'

width = 64
model = dict(
    neck=dict(type='PAFPN', out_channels=width),
    bbox_head=dict(
        in_channels=width,
        feat_channels=width,
        stacked_convs=2,
        loss_cls=dict(loss_weight=1.5),  # balances the steeper box loss
        loss_bbox=dict(type='AlphaIoULoss'),
    ),
    test_cfg=dict(nms=dict(iou_threshold=0.6)),
)

train_pipeline = [
    dict(type='LoadLesions'),
    dict(type='LoadShrunkFrame', side=384),
    # Small lesions are rare in labelled still images. Mosaics and pasting supply them.
    dict(type='RandomMosaic', size=(256, 256), zoom=(0.5, 1.4), shift=0.05, mosaic_prob=0.3),
    dict(type='PasteLesions', prob=0.4, size=(0.07, 0.4)),
    dict(type='RandomLook', jitter=(0.4, 0.4, 0.4, 0.04)),
    dict(type='RandomVideoLook'),
    dict(type='PackDetInputs'),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
