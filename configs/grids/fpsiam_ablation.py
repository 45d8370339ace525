# The ablation study of the FPSiam paper: table 2.
defaults = dict(detector='faster_rcnn_r50', pretrain='fpsiam_r50')
rows = {
    'base': dict(pretrain='baselines/simsiam_r50', imagenet=False),
    'base_fp': dict(imagenet=False),
    'base_imagenet': dict(pretrain='baselines/simsiam_r50'),
    **{
        f'lambda_{weight}': dict(pretrain_options={'model.head.loss.local_weight': weight})
        for weight in (0.0, 0.25, 0.5, 0.75, 1.0)
    },
}
