"""Print the label of a camera's image whenever it changes.

Usage: python examples/camera.py BUNDLE [SOURCE]

SOURCE is a device index (0 by default), a URL or a video file.
"""

import sys

from cil.runtime import CilError, Classifier
from cil.runtime.camera import Camera

if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
bundle = sys.argv[1]
source = sys.argv[2] if len(sys.argv) == 3 else "0"

try:
    with Classifier.load(bundle) as classifier, Camera(source) as camera:
        for result in camera.watch(classifier):
            if result.changed:
                print(f"{result.prediction.label or 'unknown'} ({result.prediction.confidence:.0%})", flush=True)
except CilError as error:
    sys.exit(f"Error: [{error.code}] {error}")
except KeyboardInterrupt:
    pass
