"""`write`, `read` and `reshard`: check the arguments once, then call a backend."""
