# ESC-50 (Piczak): 2,000 clips, 50 classes, 5 folds. For zero_shot and linear_probe.
# Run it beside ESC-50-master/, from the ZIP file of github.com/karolpiczak/ESC-50.
train-data: esc50=ESC-50-master/meta/esc50.csv::audio-root=ESC-50-master/audio
val-data: esc50=ESC-50-master/meta/esc50.csv::audio-root=ESC-50-master/audio
prompt: This is a sound of {}.

fold-column: fold
lp-freeze: true
lp-loss: ce
lp-metrics: acc
