"""Checks a cache against the model: asks a sample of its requests again, and tests the stored replies."""
