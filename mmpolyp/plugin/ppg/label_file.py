"""The COCO file in which each PPG round saves its pseudo-labels."""

from collections.abc import Sequence
from pathlib import Path

from mmpolyp.structures.coco import save_coco
from mmpolyp.utils.files import PathLike, get_relative_path


def get_pseudo_label_path(work_dir: PathLike, round_number: int | str) -> Path:
    """Return the path of a round's pseudo-label file. Rounds are numbered from 1."""
    return Path(work_dir, 'pseudo_labels', f'round_{round_number}.json')


def list_pseudo_label_files(work_dir: PathLike) -> list[Path]:
    """List the pseudo-label files in ``work_dir``, sorted by name."""
    pattern = get_pseudo_label_path(work_dir, '*')
    return sorted(pattern.parent.glob(pattern.name))


def save_pseudo_labels(path: Path, records: Sequence[dict], classes: Sequence[str]) -> None:
    """Save mmdet records as COCO JSON, with scores and masks, marked as model-labelled."""
    images: list[dict] = []
    annotations: list[dict] = []
    for image_id, record in enumerate(records, 1):
        file_name = get_relative_path(record['img_path'], path.parent)
        images.append(
            dict(id=image_id, file_name=file_name, width=record['width'], height=record['height'])
        )
        for instance in record['instances']:
            x1, y1, x2, y2 = instance['bbox']
            annotations.append(
                {
                    'id': len(annotations) + 1,
                    'image_id': image_id,
                    'category_id': instance['bbox_label'] + 1,
                    'bbox': [round(value, 1) for value in (x1, y1, x2 - x1, y2 - y1)],
                    'area': round((x2 - x1) * (y2 - y1), 1),
                    'iscrowd': 0,
                    'score': round(instance['score'], 4),
                    **({'segmentation': instance['mask']} if 'mask' in instance else {}),
                }
            )
    save_coco(
        path,
        {
            'info': {'description': 'Model-labelled pseudo-labels, which no person has checked'},
            'images': images,
            'annotations': annotations,
            'categories': [{'id': label + 1, 'name': name} for label, name in enumerate(classes)],
        },
    )
