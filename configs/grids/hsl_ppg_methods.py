# The HSL and PPG paper's tables 1 and 2d, which differ in --labelled and --detector.
# The paper's HSL results use lambda_R = 1 (reconstruction_weight).
defaults = dict(detector='faster_rcnn_r50')
hsl = dict(pretrain='hsl_r50', pretrain_options={'model.reconstruction_weight': 1.0})
rows = dict(
    imagenet=dict(),
    densecl=dict(pretrain='baselines/densecl_r50'),
    hsl=hsl,
    hsl_ppg=dict(ppg=dict(type='PublishedPPGHook'), **hsl),
    hsl_ppg_mended=dict(ppg=dict(), **hsl),
)
