custom_imports = dict(imports=['mmpolyp.plugin'])

# Input normalisation for pre-training and detection: ImageNet's mean and std, in RGB order.
pixels = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], bgr_to_rgb=True)

train_dataloader = dict(
    # Workers are reseeded in each epoch, so that a resumed run matches an uninterrupted one.
    persistent_workers=False,
    worker_init_fn=dict(type='keep_torch_seed'),
)
optim_wrapper = dict(type='FastOptimWrapper', precision='auto')
default_hooks = dict(
    guard=dict(type='GuardHook'),
    repeatable=dict(type='RepeatableHook'),
    free_cores=dict(type='FreeCoresHook'),
    logger=dict(type='LoggerHook', interval=20),
    checkpoint=dict(type='CheckpointHook', interval=1, max_keep_ckpts=2),
)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0),
    dist_cfg=dict(backend='nccl'),  # replaced by gloo if there is no GPU
)
randomness = dict(seed=0)
load_from = None
resume = False
