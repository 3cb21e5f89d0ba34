"""General-purpose helpers that do not depend on stays or POIs."""
