"""Declarations of stays, pings, POIs and visits: their fields, binary row layout and published schemas."""
