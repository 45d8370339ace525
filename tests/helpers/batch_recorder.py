"""A hook for tests of the hooks that extend training batches."""

from mmengine.hooks import Hook


class BatchRecorder(Hook):
    """A hook that appends the data samples of each training batch to ``batches``."""

    def __init__(self):
        self.batches = []

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.batches.append(data_batch['data_samples'])
