"""What vLLM would cache for each layer of a model, worked out from its `config.json`.

A config alone does not say it: transformers fills in defaults for each family, and vLLM's model
classes read some keys and not others. So `families` lists the families that altkv knows, `rules`
has their rules, and any other family, or any key that might matter and was not read, is refused.
"""

from altkv.deploy.configs.read import read_config
from altkv.deploy.configs.shapes import Attention, Cache, Layer, Model, Needs, Recurrent, caches_of

__all__ = ["Attention", "Cache", "Layer", "Model", "Needs", "Recurrent", "caches_of", "read_config"]
