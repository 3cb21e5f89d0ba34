"""Training of a model from a catalogue and stays with all, some or no labels, and refresh of its statistics."""
