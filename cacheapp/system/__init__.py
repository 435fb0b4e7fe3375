"""Files, locks and parallel work."""
