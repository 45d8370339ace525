# The FPSiam paper's tables 3, 4 and 5, which differ in --labelled and --detector.
defaults = dict(detector='faster_rcnn_r50')
rows = dict(
    imagenet=dict(),
    random=dict(imagenet=False),
    simsiam=dict(pretrain='baselines/simsiam_r50'),
    simclr=dict(pretrain='baselines/simclr_r50'),
    densecl=dict(pretrain='baselines/densecl_r50'),
    mocov2=dict(pretrain='baselines/mocov2_r50'),
    swav=dict(pretrain='baselines/swav_r50'),
    byol=dict(pretrain='baselines/byol_r50'),
    fpsiam=dict(pretrain='fpsiam_r50'),
)
