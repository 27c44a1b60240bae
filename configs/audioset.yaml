# AudioSet (Gemmeke et al.): 527 classes, several to a clip. For zero_shot and linear_probe.
# Run it beside audioset/, with the three tables from research.google.com/audioset/download.html
# and the cut clips, which are not distributed, in balanced_train/ and eval/.
train-data: audioset/balanced_train_segments.csv::audio-root=audioset/balanced_train
val-data: audioset=audioset/eval_segments.csv::audio-root=audioset/eval
class-label-path: audioset/class_labels_indices.csv
prompt: This is a sound of {}.

lp-freeze: true
lp-loss: bce
lp-metrics: map,mauc
max-steps: 5000
