"""The kinds of source, and the index that the local ones share."""
