"""The checks of `altkv doctor`. Any package may be missing or broken, so none is imported early."""
