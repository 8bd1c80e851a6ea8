"""Train on a data set, export a bundle, evaluate it, and add more classes as a device would.

Usage: python examples/folder_to_device.py DATA NEW_DATA

It writes the directories `run` and `shop` in the current directory.
"""

import sys

from cil.export import export
from cil.runtime import Classifier, evaluate
from cil.trainer import train

if len(sys.argv) != 3:
    sys.exit(__doc__)
data, new_data = sys.argv[1:]

# On the host. Training uses the train split of DATA.
train(data, "run")
export("run", "shop", precisions=["int8"])

# On the device, which needs no torch. Evaluation uses the test split of DATA.
with Classifier.load("shop") as classifier:
    accuracy = evaluate(classifier, data).figures()["accuracy"]
    print("DATA has no held-out images." if accuracy is None else f"Accuracy: {accuracy:.0%}")
    result = classifier.add_folder(new_data)
    print(f"Added {result.added} examples. The classes are: {', '.join(classifier.labels)}")
