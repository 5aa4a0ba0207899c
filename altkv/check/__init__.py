"""Differential testing: seeded cases, an oracle, and failures explained in the cache's terms.

`draw` makes a `Case` within a subject's `Scope`, which for a kernel is a row of `signatures` that
its author's `limits` may narrow. `oracle` works out every byte that the case must leave, `trial`
runs the subject on it, and `judge` compares the two. `run` does that for many cases, and has
`shrink` and `causes` explain the ones that fail.

The oracle (`oracle`, `memory`, `packed`, `shards` and `numbers`) shares no arithmetic with the rest
of altkv, so that one mistake cannot be made on both sides of the comparison.
"""
