import numpy as np
import pytest

from helpers.training import build_tiny_config, run_training
from mmpolyp.analysis.gradcam import GradCAM, load_gt_boxes
from mmpolyp.checkpoints.reader import read_checkpoint
from mmpolyp.cli import main
from mmpolyp.data.io.images import read_image
from mmpolyp.structures.coco import get_coco_image_path, load_coco


@pytest.mark.parametrize('name', ['faster_rcnn_r50', 'centernet_r50'])
def test_sheet_has_ground_truth_and_one_column_per_checkpoint(labelled, tmp_path, name):
    run_training(build_tiny_config(name, labelled, tmp_path))
    image, checkpoint = str(min(labelled.parent.rglob('*.jpg'))), str(tmp_path / 'epoch_1.pth')
    command = ['gradcam', image, f'--truth={labelled}', f'--out={tmp_path / "sheet.png"}']
    main([*command, '--checkpoints', checkpoint, checkpoint])
    columns = read_image(tmp_path / 'sheet.png')[:80].reshape(80, 3, -1)
    assert (columns[:, 1] == columns[:, 2]).all() and columns[:, 1].sum() != columns[:, 0].sum()
    with pytest.raises(SystemExit, match='exists'):
        main([*command, '--checkpoints', checkpoint])


def test_heatmap_concentrates_on_lesion(learned):
    gradcam = GradCAM(read_checkpoint(learned.checkpoint))
    gt_path = learned.held_out
    paths = [get_coco_image_path(gt_path, image) for image in load_coco(gt_path)['images']]
    lesion_means, background_means = [], []
    for path, gt_boxes in zip(paths, load_gt_boxes(gt_path, paths), strict=True):
        heatmap, _ = gradcam.compute_heatmap(read_image(path))
        lesion_mask = np.zeros(heatmap.shape, bool)
        for x1, y1, x2, y2 in gt_boxes.astype(int):
            lesion_mask[y1:y2, x1:x2] = True
        if lesion_mask.any():
            lesion_means.append(heatmap[lesion_mask].mean())
            background_means.append(heatmap[~lesion_mask].mean())
    assert len(lesion_means) >= 15
    assert np.mean(lesion_means) > 2 * np.mean(background_means)
