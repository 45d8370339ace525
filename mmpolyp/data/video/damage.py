"""Diagnostics for recordings that can be decoded only in part."""

from mmpolyp.structures.diagnostics import Diagnostic, Severity

TRUNCATED_RECORDING = Diagnostic('truncated-recording', Severity.WARNING, 'truncated or damaged')
CORRUPT_FRAMES = Diagnostic(
    'corrupt-frames', Severity.WARNING, 'damaged', detail='some frames are missing or corrupt'
)
