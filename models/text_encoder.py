"""CLIP's text encoder, with learned context vectors before each class name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.errors import EncoderError


class PromptedTextEncoder:
    """Encodes one text for each class: the start token, the context, the class name, "." and the end token.

    Args:
        model: An open_clip model. Its image encoder is deleted, to free memory.
        class_names: The text of each class.
        context_length: The number of context vectors.
        device: The device to run on.

    Attributes:
        width: The number of components of a context vector.
        logit_scale: The factor by which CLIP multiplies cosines.

    Raises:
        EncoderError: `model` does not have CLIP's causal text encoder.
    """

    def __init__(self, model: Any, class_names: Sequence[str], context_length: int, device: torch.device) -> None:
        import open_clip

        if not isinstance(model, open_clip.CLIP) or model.text_pool_type != "argmax" or model.attn_mask is None:
            raise EncoderError(
                "This method needs CLIP's text encoder. Use --encoder clip-b16 or clip-b32.",
                code="text_encoder_missing",
            )
        clip: Any = model
        del clip.visual
        self._clip = clip.to(device).requires_grad_(False)
        self._context_length = context_length
        texts = [f"{'X ' * context_length}{name}." for name in class_names]
        token_ids = open_clip.tokenize(texts, clip.context_length).to(device)
        self._end_indices = token_ids.argmax(-1)
        # Attention is causal, so the padding after the longest text has no effect.
        self._token_embeddings = clip.token_embedding(token_ids[:, : int(self._end_indices.max()) + 1])
        self.width: int = self._token_embeddings.shape[-1]
        self.logit_scale = float(clip.logit_scale.exp())

    def __call__(self, context: Tensor) -> Tensor:
        """Encode each class with `context`, [context_length, width], as unit vectors, [classes, joint width]."""
        clip = self._clip
        class_count, token_count, _ = self._token_embeddings.shape
        prefix = self._token_embeddings[:, :1]
        suffix = self._token_embeddings[:, 1 + self._context_length :]
        tokens = torch.cat([prefix, context.expand(class_count, -1, -1), suffix], 1)
        tokens = tokens + clip.positional_embedding[:token_count]
        tokens = clip.transformer(tokens, attn_mask=clip.attn_mask[:token_count, :token_count])
        end_tokens = clip.ln_final(tokens)[torch.arange(class_count), self._end_indices]
        projection = clip.text_projection
        features = end_tokens @ projection if isinstance(projection, Tensor) else projection(end_tokens)
        return functional.normalize(features.float())
