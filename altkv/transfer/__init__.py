"""Move a request's cache between processes: pack, one NIXL WRITE, unpack. See docs/transfer.md.

`Sender` and `Receiver` check each call and hand it to their transfer thread (`loop`). There a
driver joins three parts: `protocol` decides what may happen, `control` carries messages, and `data`
carries bytes. `engine` is what an engine's plugin builds on top.
"""
