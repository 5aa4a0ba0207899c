"""The families of model whose caches altkv can work out, by `model_type`.

To add one, give it a row in one of these tables. The tests build vLLM's class for every row, and
compare.
"""

from altkv.deploy.configs.families import attention, latent, multimodal, recurrent
from altkv.deploy.configs.families.attention import UNNAMED
from altkv.deploy.configs.families.family import Family
from altkv.deploy.configs.families.multimodal import WRAPPERS, Wrapper

FAMILIES = attention.FAMILIES | latent.FAMILIES | recurrent.FAMILIES | multimodal.FAMILIES

__all__ = ["FAMILIES", "UNNAMED", "WRAPPERS", "Family", "Wrapper"]
