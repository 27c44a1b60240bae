"""From a loss to an update of the weights."""
