"""The sample data of `serve --demo`."""
