"""Argument parsing and terminal output. Each command imports its dependencies when it runs, to keep --help fast."""
