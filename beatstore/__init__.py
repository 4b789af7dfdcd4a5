"""Triggers, firings and their history in SQL. This package knows SQL and time, and nothing of Celery."""
