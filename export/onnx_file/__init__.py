"""Export of a bundle and its state as one ONNX file that maps pixels to labels. It needs `onnx`, and never torch."""
