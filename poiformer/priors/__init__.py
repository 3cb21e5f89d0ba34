"""Statistics learned from the stays of many users: position noise, POI popularity, time priors and the KDE."""
