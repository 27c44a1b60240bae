"""The losses of pretraining. Each gives one value for each of this rank's pairs."""
