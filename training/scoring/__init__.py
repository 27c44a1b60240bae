"""Run a model over a whole source, on any number of ranks: to score, embed or match its clips."""
