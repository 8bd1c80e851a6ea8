"""Video capture, object detection and tracking for a fixed camera. This package needs OpenCV."""
