"""Inference backends: OpenVINO, ONNX Runtime and PyTorch."""
