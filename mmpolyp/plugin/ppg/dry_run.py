"""The stages of a dry run, which finds before the first step what would fail after the warm-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmpolyp.plugin.datasets.batch_mixing import extend_batch
from mmpolyp.plugin.datasets.frames import FrameDataset
from mmpolyp.plugin.datasets.loading import LoadFrame
from mmpolyp.plugin.engine.precision import unwrap_model
from mmpolyp.plugin.ppg.fusion import fuse_detections
from mmpolyp.plugin.ppg.label_selection import make_record
from mmpolyp.plugin.ppg.labeller import PseudoLabeller
from mmpolyp.plugin.ppg.outlines import make_box_outline
from mmpolyp.utils.errors import MMPolypError, summarise_exception


@contextmanager
def explain_failure(hook: Hook, runner: Runner, stage: str) -> Iterator[None]:
    """Convert an exception to an ``MMPolypError`` that names ``stage``, and log its traceback."""
    try:
        yield
    except MMPolypError:
        raise
    except Exception as error:
        runner.logger.exception(f'The dry run failed in {stage}')
        detector_name = type(unwrap_model(runner.model)).__name__
        raise MMPolypError(
            f'{type(hook).__name__} cannot train this {detector_name} config: {stage} raised '
            f'{type(error).__name__}: {summarise_exception(error)}'
        ) from None


def find_readable_image(pool_path: str) -> str:
    """Return the path of an image of the pool. Raises ``MMPolypError`` if most are unreadable."""
    return FrameDataset(pool_path, [LoadFrame()])[0]['img_path']


def make_example_records(labeller: PseudoLabeller, path: str) -> list[dict]:
    """Run inference on the image ``path``, and return a positive and a negative record of it.

    The pseudo-label is a box at the centre, because an untrained detector gives none.
    """
    views = [view for predictor in labeller.predictors for view in predictor.detect([path])]
    detections = fuse_detections(views)
    labeller.selector(detections, labeller.memory)
    height, width = detections.shape
    example = replace(
        detections,
        boxes=torch.tensor([[width, height, 3 * width, 3 * height]]) / 4,
        scores=torch.ones(1),
        labels=torch.zeros(1, dtype=torch.long),
        outlines=None if detections.outlines is None else make_box_outline()[None],
    )
    return [make_record(example, indices) for indices in ([0], [])]


@torch.no_grad()
def compute_example_loss(runner: Runner, pseudo_items: list[dict]) -> None:
    """Compute the loss on ``pseudo_items`` and one labelled image, and restore the buffers."""
    detector, loader = unwrap_model(runner.model), runner.train_dataloader
    for item in pseudo_items:
        item['data_samples'].set_metainfo({'pseudo': True})
    batch = loader.collate_fn([loader.dataset[0]])
    extend_batch(batch, pseudo_collate(pseudo_items))
    buffers = {name: buffer.clone() for name, buffer in detector.named_buffers()}
    detector.train()
    with runner.optim_wrapper.optim_context(detector):
        detector(**detector.data_preprocessor(batch, True), mode='loss')
    for name, buffer in buffers.items():
        detector.get_buffer(name).copy_(buffer)
