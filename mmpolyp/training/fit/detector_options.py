"""Adapting a recipe's student to the user's options, and to the size of the lesions."""

from msgspec.structs import replace

from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.inference.backends.untrusted_config import sanitise_model_config
from mmpolyp.training import configs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.detector_configs import (
    BATCH_SIZE_KEY,
    REALTIME_DETECTORS,
    get_input_size,
    load_detector_config,
    validate_data_sources,
)
from mmpolyp.training.fit.initial_weights import find_matching_backbone, find_matching_detector
from mmpolyp.training.fit.input_size import choose_continued_input_size, choose_input_size
from mmpolyp.training.fit.recipe import StudentStage
from mmpolyp.utils.errors import MMPolypError


def apply_detector_options(student: StudentStage, context: RunContext) -> StudentStage:
    """Apply ``--detector``, ``--size``, ``--weights``, ``--from`` and the batch size option.

    Raises:
        MMPolypError: If the weights match no detector, or the detector could not be exported.
    """
    inputs = context.inputs
    name, backbone = inputs.detector and str(inputs.detector), student.backbone
    if previous_run := inputs.previous_run:
        name, backbone = find_matching_detector(
            previous_run.load_weights(),
            len(previous_run.metadata.classes),
            name,
            inputs.cfg_options,
            previous_run.model_directory,
        )
    if name and name not in (student.detector, *REALTIME_DETECTORS):  # it keeps its own settings
        cfg = load_detector_config(name, inputs.cfg_options)
        settings = dict(size=get_input_size(cfg), batch_size=cfg.train_dataloader.batch_size)
        student = replace(student, **settings, min_size=None, max_size=None, overrides={})
    cfg = load_detector_config(
        name or student.detector, {**student.overrides, **inputs.cfg_options}
    )
    validate_data_sources(cfg, name or '--cfg-options')
    if path := inputs.weights.path:
        backbone = find_matching_backbone(read_checkpoint(path), cfg, path, can_replace=not name)
    if backbone:
        configs.set_backbone(cfg, backbone)
    try:
        sanitise_model_config(cfg.model.to_dict())
    except MMPolypError as error:
        raise MMPolypError(f'{name or "--cfg-options"} could not be exported: {error}') from None
    return replace(
        student,
        detector=name or student.detector,
        backbone=backbone,
        size=inputs.size or _choose_size(student, context),
        min_size=None if inputs.size or previous_run else student.min_size,
        batch_size=inputs.cfg_options.get(BATCH_SIZE_KEY, student.batch_size),
        distillation=student.distillation if cfg.model.get('neck') else None,
    )


def _choose_size(student: StudentStage, context: RunContext) -> int:
    size_range = student.size, student.max_size or student.size
    if previous_run := context.inputs.previous_run:
        return choose_continued_input_size(context.train_set, previous_run, *size_range)
    return choose_input_size(context.train_set, *size_range)
