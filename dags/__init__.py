"""Airflow DAGs that run the clickcross command line."""
