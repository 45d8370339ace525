"""Skipping the tests that need an optional extra."""

import os

import pytest


def require_onnxruntime():
    """Return the ``onnxruntime`` module, or skip the test if the extra is not installed."""
    os.environ['ORT_DISABLE_TELEMETRY'] = '1'  # set first: the import itself sends telemetry
    return pytest.importorskip('onnxruntime')
