"""Dimensions of the Earth, modelled as a sphere."""

import math

EARTH_RADIUS_M = 6_371_008.8  # the mean radius
METRES_PER_DEGREE = EARTH_RADIUS_M * math.pi / 180  # of latitude, or of longitude at the equator
