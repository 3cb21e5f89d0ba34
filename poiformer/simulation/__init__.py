"""A synthetic city: POIs, labelled stays and pings."""
