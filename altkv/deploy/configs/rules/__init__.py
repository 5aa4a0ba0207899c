"""The rules by which transformers and vLLM's model classes turn a config into layers.

Each rule takes a `Config` and returns what every layer caches. It reads just the keys that vLLM
does, and raises `AltKVError` for a value that it cannot follow.
"""
