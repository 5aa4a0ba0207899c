"""The protocol's messages and state. Nothing here does I/O, so a simulated link can test it."""
