# Clotho (Drossos, Lipping and Virtanen): 1,045 clips with five captions each. For retrieval.
# Run it beside the table and the unpacked evaluation/, from zenodo.org/records/4783391.
val-data: clotho=clotho_captions_evaluation.csv::audio-root=evaluation
