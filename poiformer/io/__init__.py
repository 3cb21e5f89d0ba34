"""Readers of stays, pings, POIs and visits from files and data frames, and writers of output files."""
