"""Linear probe evaluation of the frozen backbone during pre-training, with a few labels."""

from mmpolyp.plugin.probe.hook import ProbeHook

__all__ = ['ProbeHook']
