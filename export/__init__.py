"""Export of a run as a bundle, and of a bundle or a run as one ONNX file."""

from .exporter import export
from .onnx_file.exporter import export_onnx

__all__ = ["export", "export_onnx"]
