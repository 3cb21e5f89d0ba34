"""Stay detection from pings. This package uses no I/O, no clock and no model."""
