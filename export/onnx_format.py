"""The parameters of the ONNX format that every exported graph shares."""

OPSET = 18
MAX_WEIGHT_BYTES = 2**31 - 2**24  # Protobuf's limit on a file, minus space for the nodes.
