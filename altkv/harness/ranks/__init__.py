"""A transfer between local processes, one for each rank, with every byte checked.

`altkv transfer`, `altkv doctor` and `altkv bench transfer` all run on it. A `RankGroup` starts the
processes. In each, a `Rank` keeps its cache in a holder, and fills or checks it with a `Pattern`.
"""
