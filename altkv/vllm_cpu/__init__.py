"""Run vLLM's CUDA wheel with no GPU, for trying and testing."""
