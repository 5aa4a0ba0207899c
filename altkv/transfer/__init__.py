"""Moving a cache between processes: pack, one NIXL WRITE, unpack. See docs/transfer.md.

`sending` and `receiving` hold the protocol's state and do no I/O. `sender` and `receiver` drive
them, each from one thread, over `network` for messages and `staging` for data.
"""
