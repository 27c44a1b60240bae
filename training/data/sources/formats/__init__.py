"""Read a table of any format into rows, and select some. Nothing here knows what cells mean."""
