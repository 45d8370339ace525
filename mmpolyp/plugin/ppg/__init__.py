"""Prototype-based pseudo-label generation (PPG): semi-supervised training for any detector."""

from mmpolyp.plugin.ppg import config_migration
from mmpolyp.plugin.ppg.hook import PPGHook
from mmpolyp.plugin.ppg.memory import PPGMemoryBank
from mmpolyp.plugin.ppg.published import PublishedPPGHook
from mmpolyp.plugin.ppg.teacher import DetectorTeacher

__all__ = ['DetectorTeacher', 'PPGHook', 'PPGMemoryBank', 'PublishedPPGHook', 'config_migration']
