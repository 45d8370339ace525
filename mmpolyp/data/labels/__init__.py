"""Reading label files and importing them as COCO splits: ``mmpolyp import``.

``importer`` is the entry point, and ``coco_loading`` that of training and evaluation. Each
subpackage imports only from those listed after it:

- ``output``: COCO conversion, the text summary and the contact sheet.
- ``transforms``: box validation, class mapping, frame extraction, concatenation of sources.
- ``reading``: from a directory, archive or file to one ``LabelSet``.
- ``provenance``: each sample's split, video and patient.
- ``formats``: one reader for each annotation format.
- ``files``: the file index of a dataset, and matching labels to images.
"""
