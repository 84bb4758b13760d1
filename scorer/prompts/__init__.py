"""Turns request bytes into the token ids that vLLM computes: `model.read(parse_body(path, data))`."""

from scorer.prompts.apis.body import Api, Body, api_of, parse_body
from scorer.prompts.model import Model
from scorer.prompts.settings import ModelError, ModelSettings

__all__ = ["Api", "Body", "Model", "ModelError", "ModelSettings", "api_of", "parse_body"]
