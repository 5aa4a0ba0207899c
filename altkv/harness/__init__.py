"""Start and stop local processes: engines, routers and the ranks of a transfer."""
