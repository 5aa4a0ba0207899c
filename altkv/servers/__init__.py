"""vLLM servers that altkv starts on loopback, for its commands and benchmarks."""
