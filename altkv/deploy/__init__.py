"""From a model and two sides to a plan and the engines' commands. It needs no torch."""
