# AudioCaps (Kim et al.): 975 test clips with five captions each. For retrieval.
# Run it beside audiocaps/, with dataset/test.csv from github.com/cdjkim/audiocaps and the cut
# clips, which are not distributed, in test/.
val-data: audiocaps=audiocaps/test.csv::audio-root=audiocaps/test
