"""Models written once for a single device, with the plans that make them parallel."""

from simmesh.models.config import LlamaConfig
from simmesh.models.llama import Llama
from simmesh.models.losses import CausalLMLoss, causal_lm_loss, next_token_labels, valid_tokens
from simmesh.models.plans import llama_config

__all__ = [
    "CausalLMLoss",
    "Llama",
    "LlamaConfig",
    "causal_lm_loss",
    "llama_config",
    "next_token_labels",
    "valid_tokens",
]
