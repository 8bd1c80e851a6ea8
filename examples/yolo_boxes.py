"""Classify each object that an Ultralytics detector finds.

Usage: python examples/yolo_boxes.py BUNDLE WEIGHTS SOURCE

It needs: pip install ultralytics
"""

import sys

from ultralytics import YOLO

from cil.runtime import Classifier

if len(sys.argv) != 4:
    sys.exit(__doc__)
bundle, weights, source = sys.argv[1:]

with Classifier.load(bundle) as classifier:
    for result in YOLO(weights)(source, stream=True, verbose=False):
        predictions = classifier.classify_boxes(result.orig_img, result.boxes, bgr=True)
        for box, prediction in zip(result.boxes.xyxy.tolist(), predictions, strict=True):
            print(result.path, [round(value) for value in box], prediction.label or "unknown", sep="\t")
