"""Run vLLM's CUDA wheel with no GPU, for trying and testing.

With `ALTKV_CPU=1`, vLLM loads `platform`. The other modules are plain torch in the place of kernels
that only vLLM's CPU build or a GPU has: `attention`, `mla` and `sparse` read the cache with
`pages`, `recurrent` and `kimi` update state, and `experts` runs a mixture of experts. All of them
run on a worker's main thread.
"""
