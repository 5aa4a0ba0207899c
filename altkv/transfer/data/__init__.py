"""Carry bytes: staging, and NIXL writes between two ranks' staging."""
