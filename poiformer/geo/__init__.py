"""Coordinates, shapes, distances and the spatial index."""
