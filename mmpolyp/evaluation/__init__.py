"""COCO mAP, clinical metrics and the HTML report. Imports neither torch nor OpenMMLab."""
