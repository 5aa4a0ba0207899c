"""Reaching memory that another framework or an engine owns."""

from altkv.bridge.views import EngineTensors, view_regions

__all__ = ["EngineTensors", "view_regions"]
