"""A transfer between local processes, one for each rank."""
