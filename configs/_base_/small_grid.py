# The base of the small grids, whose runs take 1 to 2 minutes on one CPU core.
defaults = dict(
    detector='realtime_n',
    size=128,
    steps=300,
    pretrain_steps=150,
    pretrain_options={'train_dataloader.num_workers': 0},
)
ppg = dict(warmup=0.4, rounds=2)
threshold = dict(score_thr=0.7, similarity_thr=None, extensions=dict(flips=False), **ppg)
