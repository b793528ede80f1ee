"""Gradient, noise and curvature of anyone's model: functions of tensors, with no Lightning in them."""

from bench.probes.geometry import Geometry
from bench.probes.measurement import measure

__all__ = ["Geometry", "measure"]
