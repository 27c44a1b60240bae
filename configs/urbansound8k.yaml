# UrbanSound8K (Salamon, Jacoby and Bello): 8,732 clips, 10 classes, 10 folds. For zero_shot and
# linear_probe. Run it beside UrbanSound8K/, from zenodo.org/records/1203745.
train-data: urbansound8k=UrbanSound8K/metadata/UrbanSound8K.csv::audio-root=UrbanSound8K/audio
val-data: urbansound8k=UrbanSound8K/metadata/UrbanSound8K.csv::audio-root=UrbanSound8K/audio
audio-template: fold{fold}/{slice_file_name}
prompt: This is a sound of {}.

fold-column: fold
lp-freeze: true
lp-loss: ce
lp-metrics: acc
