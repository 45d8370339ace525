# The HSL and PPG paper's tables 2a (lambda), 2b (thresholds) and 2c (memory).
defaults = dict(
    detector='faster_rcnn_r50',
    pretrain='hsl_r50',
    pretrain_options={'model.reconstruction_weight': 1.0},
)
paper = dict(type='PublishedPPGHook')
rows = {
    **{
        f'lambda_{weight}': dict(pretrain_options={'model.reconstruction_weight': weight})
        for weight in (1.0, 0.5, 2.0, 5.0)
    },
    **{
        f'threshold_{score}': dict(ppg=dict(score_thr=score, similarity_thr=None, **paper))
        for score in (0.5, 0.6, 0.7)
    },
    'fifo': dict(ppg=dict(memory=dict(update='fifo'), **paper)),
    'ppg': dict(ppg=paper),
}
