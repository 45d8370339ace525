"""Running the stages of a plan within a deadline."""

from dataclasses import dataclass, field
from pathlib import Path

from mmengine.config import Config

from mmpolyp.evaluation.report.writer import Stage
from mmpolyp.structures.coco import load_coco
from mmpolyp.training import jobs
from mmpolyp.training.fit import stage_configs
from mmpolyp.training.fit.context import RunContext
from mmpolyp.training.fit.deadline import Deadline
from mmpolyp.training.fit.planning import MIN_TRAINING_FRACTION, Plan
from mmpolyp.training.fit.pool_labels import label_pool


@dataclass
class StageRunner:
    """Runs a plan's stages. A finished stage is not repeated, and an interrupted one resumes."""

    context: RunContext
    plan: Plan
    deadline: Deadline
    checkpoints: dict[str, Path] = field(default_factory=dict)  # by stage name
    report_rows: list[Stage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    used_pool: bool = False  # whether any stage has trained on unlabelled frames

    def run_stages(self) -> None:
        """Train all stages, and fill the other fields with their results."""
        context, recipe = self.context, self.plan.recipe
        if recipe.pretrain:
            self._train('pretrain', stage_configs.build_pretrain_config(context, recipe))
        labels_path = self._run_teacher() if recipe.teacher else None
        cfg = stage_configs.build_student_config(context, recipe, self.checkpoints, labels_path)
        self._train('student', cfg)
        self._validate('student', cfg, recipe.student.detector)
        self.used_pool = bool(recipe.pretrain or labels_path or recipe.student.ppg is not None)
        has_labeller = recipe.student.pseudo_labels_ratio or recipe.student.ppg is not None
        if context.image_counts['unlabelled'] and not (self.used_pool or has_labeller):
            self._add_note('The unlabelled frames were not used: the run had no teacher.')

    def _run_teacher(self) -> Path | None:
        """Train the teacher. Returns the path of its labels for the pool, if they are usable."""
        recipe, settings = self.plan.recipe, self.plan.recipe.pool_labels
        assert recipe.teacher
        cfg = stage_configs.build_teacher_config(self.context, recipe)
        self._train('teacher', cfg)
        metrics, detections_path = self._validate('teacher', cfg, recipe.teacher.detector)
        if not recipe.student.pseudo_labels_ratio:
            return None
        if metrics['AP50'] < settings.min_teacher_ap50:
            self._add_note(
                "The unlabelled frames got no pseudo-labels: the teacher's validation AP50 was "
                f'{100 * metrics["AP50"]:.1f}, under {100 * settings.min_teacher_ap50:.0f}.'
            )
            return None
        self.deadline.log_progress('Labelling the pool')
        path = label_pool(self.context, settings, self.checkpoints['teacher'], detections_path)
        labels = load_coco(path)
        positive_count = len({box['image_id'] for box in labels['annotations']})
        self._add_note(
            f'The teacher gave pseudo-labels to {positive_count:,} of the unlabelled frames, and '
            f'{len(labels["images"]) - positive_count:,} were used as negatives.'
        )
        return path if positive_count else None

    def _add_note(self, note: str) -> None:
        self.notes.append(note)
        self.deadline.log_progress(note)

    def _train(self, name: str, cfg: Config) -> None:
        self.deadline.log_progress(f'Stage {len(self.checkpoints) + 1}: {name}')
        self.checkpoints[name] = jobs.train_or_resume(
            self.context.get_stage_directory(name), cfg, cfg.processes, self._allocate_seconds(name)
        )

    def _allocate_seconds(self, name: str) -> float | None:
        """Return a stage's share of the remaining time, in proportion to its expected duration."""
        if (seconds := self.deadline.get_remaining_seconds()) is None:
            return None
        durations = self.plan.durations
        reserved_seconds = durations.other.get('export', 0)
        if name != 'student':
            reserved_seconds += durations.other.get('labelling', 0)
        weights = {
            stage_name: durations.training.get(stage_name, stage.steps)
            for stage_name, stage in self.plan.recipe.stages.items()
            if stage_name not in self.checkpoints
        }
        seconds = max(seconds - reserved_seconds, MIN_TRAINING_FRACTION * seconds)
        return seconds * weights[name] / (sum(weights.values()) or 1)

    def _validate(self, name: str, cfg: Config, detector: str) -> tuple[dict[str, float], Path]:
        """Add a stage's row to the report. Returns its validation metrics and detections."""
        gt_path = self.context.data_directory / 'val.json'
        metrics, detections_path = jobs.evaluate_checkpoint(cfg, self.checkpoints[name], gt_path)
        self.report_rows.append(Stage(name.capitalize(), metrics['AP'], note=Path(detector).stem))
        self.deadline.log_progress(f'{name.capitalize()}: validation AP {100 * metrics["AP"]:.1f}')
        return metrics, detections_path
