# FSD50K (Fonseca et al.): 200 classes, several to a clip. For zero_shot and linear_probe.
# Run it beside the three folders below, from zenodo.org/records/4060432.
train-data: FSD50K.ground_truth/dev.csv::audio-root=FSD50K.dev_audio::where=split=train
val-data: fsd50k=FSD50K.ground_truth/eval.csv::audio-root=FSD50K.eval_audio
prompt: This is a sound of {}.

lp-freeze: true
lp-loss: bce
lp-metrics: map,mauc
max-steps: 10000
