"""Logging each trained model to MLflow."""
