"""Batch jobs: attribution of files and refresh from a topic."""
