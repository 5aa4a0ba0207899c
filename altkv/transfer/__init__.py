"""Moving a cache between processes: pack, one NIXL WRITE, unpack. See docs/transfer.md.

`sending` (with `leases`) and `receiving` (with `peers` and `claims`) hold the protocol's state and
do no I/O. `sender` and `receiver` drive them, each from one thread, over `network` for messages,
`staging` for kernels and `agent` for data.
"""
