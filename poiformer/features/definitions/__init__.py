"""The feature definitions. Stored models refer to features by name, so a changed formula needs a new name."""
