"""Run vLLM's CUDA wheel with no GPU, for trying and testing.

With `ALTKV_CPU=1`, vLLM loads `platform`. The other modules are plain torch in the place of kernels
that only vLLM's CPU build has: `attention` and `mla` read the cache with `pages`, and `recurrent`
updates Mamba 2 and gated delta net state. All of them run on a worker's main thread.
"""
