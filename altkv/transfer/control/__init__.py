"""Carry messages: sockets, and the admission of peers."""
