"""`--attention-backend CUSTOM`: altkv writes the cache, and vLLM attends to it."""
