"""The routes of the Open Inference Protocol, which Triton's and KServe's clients use."""

import zlib
from importlib.metadata import version as get_package_version
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Path, Request, Response

from ...errors import DataError, NotFoundError
from ..batching import LARGE_BODY_BYTES
from ..errors import create_body_too_large_error
from ..tensors import HEADER_LENGTH_HEADER, OUTPUT_DATATYPES, encode_inference_response, parse_inference_request
from .parameters import App, describe_response

MODEL_NAME = "cil"
_DETECT_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_CONFIG_DATATYPES = {"BYTES": "TYPE_STRING", "FP32": "TYPE_FP32"}
_REQUEST_SCHEMA = {"$ref": "#/components/schemas/InferenceRequest"}
_REQUEST_BODY = {"requestBody": {"required": True, "content": {"application/json": {"schema": _REQUEST_SCHEMA}}}}

router = APIRouter(prefix="/v2", tags=["open inference protocol"])


async def _validate_model_name(app: App, model: Annotated[str, Path(examples=[MODEL_NAME])]) -> str:
    if model not in (MODEL_NAME, app.models.current.bundle.path.name):
        raise NotFoundError(
            f"There is no model {model!r}. Use {MODEL_NAME!r}, or the name of the bundle directory.",
            code="model_not_found",
            model=model,
        )
    return model


async def _validate_model_version(version: Literal["1"]) -> None:
    """Accept only `version` 1, which is always the bundle in service."""


ModelName = Annotated[str, Depends(_validate_model_name)]


@router.get("")
async def get_server_metadata() -> dict[str, Any]:
    """Return the server's name, version and protocol extensions."""
    extensions = ["binary_tensor_data", "model_configuration"]
    return {"name": "cil", "version": get_package_version("cil"), "extensions": extensions}


@router.post("/repository/index")
async def list_models() -> list[dict[str, str]]:
    """List the models. There is always exactly one."""
    return [{"name": MODEL_NAME, "version": "1", "state": "READY"}]


async def get_model_metadata(model: ModelName) -> dict[str, Any]:
    """Return the input and output tensors of `model`."""
    return {
        "name": model,
        "versions": ["1"],
        "platform": "cil",
        "inputs": [{"name": "image", "datatype": "BYTES", "shape": [-1]}],
        "outputs": [{"name": name, "datatype": datatype, "shape": [-1]} for name, datatype in OUTPUT_DATATYPES.items()],
    }


async def get_model_config(model: ModelName) -> dict[str, Any]:
    """Return the tensors of `model` as a Triton model configuration."""
    metadata = await get_model_metadata(model)
    config: dict[str, Any] = {"name": model, "platform": "cil", "backend": "cil", "max_batch_size": 0}
    for config_key, metadata_key in (("input", "inputs"), ("output", "outputs")):
        config[config_key] = [
            {"name": tensor["name"], "data_type": _CONFIG_DATATYPES[tensor["datatype"]], "dims": tensor["shape"]}
            for tensor in metadata[metadata_key]
        ]
    return config


async def get_model_readiness(model: ModelName) -> dict[str, Any]:
    """Return 200 if `model` exists."""
    return {"name": model, "ready": True}


async def run_inference(
    request: Request,
    app: App,
    model: ModelName,
    header_length: Annotated[int | None, Header(alias=HEADER_LENGTH_HEADER, ge=1)] = None,
) -> Response:
    """Classify the images in the one input tensor.

    The input is encoded images as BYTES [n], which in JSON are base64 or `data:` URLs; or RGB pixels as
    UINT8 [n, height, width, 3].
    """
    body = await request.body()
    if request.headers.get("content-encoding") in ("gzip", "deflate"):
        body = await app.batcher.run_decoder(_decompress_body, body, app.config.max_body_bytes)
    inference, images = await app.batcher.run_decoder(
        parse_inference_request, body, header_length, is_large=len(body) > LARGE_BODY_BYTES
    )
    predictions = await app.batcher.classify_images(
        images, inference.parameters.domain if inference.parameters else None
    )
    json_part, binary_part = encode_inference_response(model, inference, predictions)
    if not binary_part:
        return Response(json_part, media_type="application/json")
    headers = {HEADER_LENGTH_HEADER: str(len(json_part))}
    return Response(json_part + binary_part, headers=headers, media_type="application/octet-stream")


def _decompress_body(body: bytes, max_bytes: int) -> bytes:
    try:
        body = zlib.decompressobj(_DETECT_GZIP_OR_ZLIB).decompress(body, max_bytes + 1)
    except zlib.error as error:
        raise DataError(
            f"The body is not compressed as its Content-Encoding header says: {error}.", code="content_encoding_invalid"
        ) from error
    if len(body) > max_bytes:
        raise create_body_too_large_error(max_bytes)
    return body


def _add_model_routes(path: str, dependencies: list[Any]) -> None:
    router.get(path, dependencies=dependencies)(get_model_metadata)
    router.get(f"{path}/config", dependencies=dependencies)(get_model_config)
    router.get(f"{path}/ready", dependencies=dependencies)(get_model_readiness)
    router.post(
        f"{path}/infer",
        dependencies=dependencies,
        openapi_extra=_REQUEST_BODY,
        responses=describe_response("application/octet-stream"),
    )(run_inference)


_add_model_routes("/models/{model}", [])
_add_model_routes("/models/{model}/versions/{version}", [Depends(_validate_model_version)])
