"""The content-addressed names of a bundle's files, which let old and new files coexist until the manifest changes."""

import re

BUNDLE_FILE_PATTERN = re.compile(r"((stem|tail|encoder|crop)-\w+-[0-9a-f]{12}\.onnx|tensors-[0-9a-f]{12}\.safetensors)")


def format_file_name(role: str, sha256: str) -> str:
    """Return the name of the file with the hash `sha256` and a `role` such as "tensors" or "stem.int8"."""
    extension = "safetensors" if role == "tensors" else "onnx"
    return f"{role.replace('.', '-')}-{sha256[:12]}.{extension}"
