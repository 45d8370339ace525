"""Fix: disable mmpretrain's multimodal models if transformers 5 is installed.

They fail to import with that version, and so does mmdet, which imports mmpretrain.
"""

from mmpretrain.utils import dependency

if dependency.satisfy_requirement('transformers>=5.0.0'):
    dependency.WITH_MULTIMODAL = False
