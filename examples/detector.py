"""Track the objects that your own detector finds, and print one prediction for each.

Usage: python examples/detector.py BUNDLE [SOURCE]

SOURCE is a device index (0 by default), a URL or a video file. The detector in this example finds saturated colors.
"""

import sys

import cv2

from cil.runtime import CilError, Classifier
from cil.runtime.camera import Camera

MIN_AREA = 400  # pixels


def detect_objects(frame):
    """Return one row that starts with x1, y1, x2, y2 for each object in the BGR array `frame`.

    With Ultralytics, this would be `model(frame)[0].boxes.xyxy`.
    """
    mask = cv2.inRange(cv2.cvtColor(frame, cv2.COLOR_BGR2HSV), (0, 110, 90), (180, 255, 255))
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, cv2.getStructuringElement(cv2.MORPH_RECT, (25, 25)))
    _, _, statistics, _ = cv2.connectedComponentsWithStats(mask)
    components = statistics[1:]  # The first component is the background.
    return [(x, y, x + width, y + height) for x, y, width, height, area in components if area > MIN_AREA]


if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
bundle = sys.argv[1]
source = sys.argv[2] if len(sys.argv) == 3 else "0"

try:
    with Classifier.load(bundle) as classifier, Camera(source, detector=detect_objects, realtime=False) as camera:
        for track in camera.watch(classifier):
            print(f"{track.start:.1f} s: {track.label or 'unknown'} ({track.confidence:.0%})", flush=True)
except CilError as error:
    sys.exit(f"Error: [{error.code}] {error}")
except KeyboardInterrupt:
    pass
