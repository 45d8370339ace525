"""Converting a checkpoint to a model directory: ONNX, int8 quantisation and validation."""
