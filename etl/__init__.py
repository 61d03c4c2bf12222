"""The warehouse: Delta tables, the Spark session, ingest, and running features over days."""
