"""The `altkv` command."""
