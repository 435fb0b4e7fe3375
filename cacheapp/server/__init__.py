"""The Django app: the index, the REST API and the dashboard."""
