"""The public Python API. Stays, pings and POIs may be paths, or pandas, GeoPandas or Polars frames."""
