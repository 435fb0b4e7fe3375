"""Work that outlasts a request: the job runner, audits, and the watcher that keeps the index current."""
