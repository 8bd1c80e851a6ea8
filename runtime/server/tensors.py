"""The request and response bodies of the Open Inference Protocol, in JSON or with binary tensors."""

import base64
import json
import math
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from pydantic import BaseModel, Field

from ..common.formatting import format_names
from ..errors import DataError
from ..images.preprocessing import ImageInput
from ..results import Prediction
from .config import MAX_IMAGES_PER_REQUEST

HEADER_LENGTH_HEADER = "Inference-Header-Content-Length"
OUTPUT_DATATYPES = {"label": "BYTES", "score": "FP32", "domain": "BYTES", "confidence": "FP32"}
_LENGTH_PREFIX = struct.Struct("<I")  # Precedes each element of a binary BYTES tensor.
_PARSE_CHUNK_BYTES = 2**16
_UNSUPPORTED_PARAMETERS = {"classification", "shared_memory_region"}
_DATA_URL_PREFIX = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
# Accept the URL-safe alphabet and line breaks too.
_BASE64_NORMALIZATION = bytes.maketrans(b"-_", b"+/")
_BASE64_IGNORED_CHARACTERS = b" \t\r\n="


class Parameters(BaseModel, extra="allow"):
    """The parameters of a request or of one tensor."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    domain: str | None = None


class InputTensor(BaseModel):
    """Encoded images as BYTES [n], or RGB pixels as UINT8 [n, height, width, 3]."""

    name: str
    shape: Annotated[list[Annotated[int, Field(ge=1, lt=2**31)]], Field(min_length=1, max_length=4)]
    datatype: Literal["BYTES", "UINT8"]
    parameters: Parameters | None = None
    data: list[Any] | None = None


class RequestedOutput(BaseModel):
    """An output tensor that the response must contain."""

    name: Literal["label", "score", "domain", "confidence"]
    parameters: Parameters | None = None


class InferenceRequest(BaseModel):
    """The JSON part of an inference request. Without `outputs`, the response contains every output."""

    id: str | None = None
    parameters: Parameters | None = None
    inputs: Annotated[list[InputTensor], Field(min_length=1, max_length=1)]
    outputs: Annotated[list[RequestedOutput], Field(max_length=len(OUTPUT_DATATYPES))] | None = None


def parse_inference_request(body: bytes, header_length: int | None) -> tuple[InferenceRequest, Sequence[ImageInput]]:
    """Parse the body of an inference request.

    Args:
        body: The uncompressed body.
        header_length: The length of the JSON part if binary data follows it, or None.

    Returns:
        The request, and its images: encoded files, or uint8 arrays of shape [height, width, 3].

    Raises:
        ValidationError: The JSON does not match `InferenceRequest`.
        DataError: The data does not match its declaration, there are too many images, or a parameter is unsupported.
    """
    envelope, json_data = _extract_input_data(body[:header_length])
    request = InferenceRequest.model_validate_json(envelope)
    _reject_unsupported_parameters(request)
    tensor = request.inputs[0]
    binary_data = b"" if header_length is None else body[header_length:]
    declared_size = tensor.parameters.binary_data_size if tensor.parameters else None
    if (declared_size is None) == (tensor.data is None) or len(binary_data) != (declared_size or 0):
        raise DataError(
            "The input needs either data, or a binary_data_size that equals the number of bytes after the JSON "
            f"({len(binary_data):,}). The {HEADER_LENGTH_HEADER} header gives the length of the JSON.",
            code="tensor_size_mismatch",
            byte_count=len(binary_data),
        )
    image_count = math.prod(tensor.shape if tensor.datatype == "BYTES" else tensor.shape[:-3])
    if image_count > MAX_IMAGES_PER_REQUEST:
        raise DataError(
            f"The input has {image_count:,} images, over the limit of {MAX_IMAGES_PER_REQUEST:,}. Send fewer.",
            code="tensor_too_many_images",
            image_count=image_count,
            max_image_count=MAX_IMAGES_PER_REQUEST,
        )
    try:
        if tensor.datatype == "UINT8":
            pixels = binary_data if tensor.data is None else _parse_uint8_list(json_data)
            return request, _split_pixel_tensor(pixels, tensor.shape)
        if tensor.data is None:
            return request, _split_binary_elements(binary_data, image_count)
        texts = np.array(msgspec.json.decode(json_data), object).reshape(image_count)
        return request, [_decode_base64(text) for text in texts]
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError, struct.error) as error:
        raise DataError(
            f"The input's data is not {tensor.datatype} of shape {tensor.shape}: {error}. Send encoded images as "
            "BYTES [n] (in JSON, as base64 or a data: URL), or RGB pixels as UINT8 [n, height, width, 3].",
            code="tensor_data_invalid",
            datatype=tensor.datatype,
            shape=tensor.shape,
            cause=str(error),
        ) from error


def encode_inference_response(
    model_name: str, request: InferenceRequest, predictions: Sequence[Prediction]
) -> tuple[bytes, bytes]:
    """Encode predictions as output tensors. The label of an unknown image is an empty string.

    Args:
        model_name: The model name that the client used.
        request: The request, which selects the outputs and their encoding.
        predictions: One prediction for each image.

    Returns:
        The JSON part of the response, and the binary data that follows it.
    """
    outputs = []
    binary_data = b""
    is_binary_by_default = bool(request.parameters and request.parameters.binary_data_output)
    selection = [(output.name, output.parameters) for output in request.outputs or ()]
    for name, parameters in selection or [(name, None) for name in OUTPUT_DATATYPES]:
        values = [getattr(prediction, name) for prediction in predictions]
        values = ["" if value is None else value for value in values]
        output: dict[str, Any] = {"name": name, "datatype": OUTPUT_DATATYPES[name], "shape": [len(values)]}
        is_binary = parameters.binary_data if parameters else None
        if is_binary or (is_binary is None and is_binary_by_default):
            packed_values = _pack_values(OUTPUT_DATATYPES[name], values)
            output["parameters"] = {"binary_data_size": len(packed_values)}
            binary_data += packed_values
        else:
            output["data"] = values
        outputs.append(output)
    response = {"model_name": model_name, "model_version": "1", "id": request.id or "", "outputs": outputs}
    return json.dumps(response).encode(), binary_data


def _extract_input_data(document: bytes) -> tuple[bytes, bytes]:
    """Return `document` with an empty `data` list in its input, and the JSON text of that list.

    As Python objects, millions of numbers would take a gigabyte, and creating them would block every other request.
    """
    with suppress(msgspec.DecodeError, LookupError, RecursionError, UnicodeError):  # Validation reports these.
        fields: dict[str, Any] = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
        inputs = msgspec.json.decode(fields["inputs"], type=list[dict[str, msgspec.Raw]])
        json_data = bytes(inputs[0]["data"])
        if json_data.startswith(b"["):
            return msgspec.json.encode(fields | {"inputs": [inputs[0] | {"data": []}, *inputs[1:]]}), json_data
    return document, b"[]"


def _reject_unsupported_parameters(request: InferenceRequest) -> None:
    for tensor in (*request.inputs, *(request.outputs or ())):
        extra_parameters = tensor.parameters.model_extra if tensor.parameters else None
        unsupported = sorted(_UNSUPPORTED_PARAMETERS.intersection(extra_parameters or ()))
        if unsupported:
            raise DataError(
                f"The parameter {format_names(unsupported)} is not supported. Omit it.",
                code="tensor_parameter_unsupported",
                parameters=unsupported,
            )


def _parse_uint8_list(json_data: bytes) -> bytes:
    """Parse a flat or nested JSON list in chunks. Any value that is not an integer from 0 to 255 raises."""
    chunks = []
    start = 0
    while start < len(json_data):
        end = json_data.find(b",", start + _PARSE_CHUNK_BYTES)
        if end < 0:
            end = len(json_data)
        flat_values = json_data[start:end].translate(None, b"[]")
        chunks.append(bytes(msgspec.json.decode(b"[%s]" % flat_values)))
        start = end + 1
    return b"".join(chunks)


def _split_pixel_tensor(pixels: bytes, shape: list[int]) -> list[np.ndarray]:
    if len(shape) < 3 or shape[-1] != 3:
        raise ValueError("the last of three or four axes must be the 3 color channels")
    return list(np.frombuffer(pixels, np.uint8).reshape(shape).reshape(-1, *shape[-3:]))


def _split_binary_elements(binary_data: bytes, element_count: int) -> list[bytes]:
    elements = []
    end = 0
    for _ in range(element_count):
        start = end + _LENGTH_PREFIX.size
        end = start + _LENGTH_PREFIX.unpack_from(binary_data, end)[0]
        elements.append(binary_data[start:end])
    if end != len(binary_data):
        raise ValueError(f"its elements take {end:,} bytes, not {len(binary_data):,}")
    return elements


def _decode_base64(text: object) -> bytes:
    """Decode base64 or a base64 `data:` URL. Other text raises, where a lenient decoder would return garbage."""
    if not isinstance(text, str):
        raise TypeError("an element is not a string")
    prefix = _DATA_URL_PREFIX.match(text)
    digits = text[prefix.end() if prefix else 0 :].encode().translate(_BASE64_NORMALIZATION, _BASE64_IGNORED_CHARACTERS)
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise ValueError("an element is not base64, and the server opens no URL or path") from None


def _pack_values(datatype: str, values: list[Any]) -> bytes:
    if datatype == "FP32":
        return np.array(values, "<f4").tobytes()
    return b"".join(_LENGTH_PREFIX.pack(len(text)) + text for text in map(str.encode, values))
