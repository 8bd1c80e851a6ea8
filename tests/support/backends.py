"""Running a back end directly, without a classifier."""


def run_backend(backend, pixels, tail_prompts=None, stem_prompts=None):
    """Return the keys and the outputs for `pixels`. `tail_prompts` has one array, or None, for each image."""
    if tail_prompts is None and stem_prompts is None:
        outputs = backend.run_encoder(pixels)
        return outputs["key"], outputs["embedding"]
    with backend.acquire_inference_lock():
        stem_output = backend.run_stem(pixels, stem_prompts)
        return stem_output.keys, backend.run_tail(stem_output, tail_prompts or [None] * len(pixels))["embedding"]
