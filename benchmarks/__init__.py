"""This must be a regular package: trackintel installs a directory of the same name, which would otherwise shadow it."""
