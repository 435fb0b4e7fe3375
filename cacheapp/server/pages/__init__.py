"""The dashboard. A view parses the request, calls a service and renders."""
