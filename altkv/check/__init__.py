"""Differential testing: seeded cases, an oracle, and failures explained in the cache's terms."""
