"""The index: what the database knows of each directory. It can always be rebuilt from the files."""
