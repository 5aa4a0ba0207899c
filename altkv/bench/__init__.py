"""`altkv bench`: altkv, its peers and a measured ceiling, timed in one run."""
