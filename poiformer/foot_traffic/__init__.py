"""Aggregation of visits into foot-traffic tables."""
