"""Files: atomic writes, remote files and their credentials, caches, and the store of results."""
