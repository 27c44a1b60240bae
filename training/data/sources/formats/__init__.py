"""Read a table's file into rows of cells, whatever its format. Nothing here knows their meaning."""
