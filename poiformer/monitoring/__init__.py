"""Metrics, health checks, the watchdog, drift detection and the log of invalid input."""
