"""Drift detection: find faults in a feed of stays, without labels."""
