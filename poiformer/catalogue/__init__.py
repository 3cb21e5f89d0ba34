"""The POI catalogue: its arrays, categories, opening hours, land cover and redaction rules."""
