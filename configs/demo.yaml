# Learns to match synthesised sounds with their captions in a few minutes, with no download.
train-data: synthetic:train
val-data: held-out=synthetic:test

amodel: spectrogram-transformer
audio-width: 96
audio-depth: 2
audio-heads: 4
tmodel: text-transformer
text-width: 96
text-depth: 2
text-heads: 4
embed-dim: 96

sample-rate: 16000
clip-seconds: 1.6
fft-samples: 512
hop-samples: 160
fmax: 8000
# Stripes across time would hide the notes that the captions count.
time-masks: 0

global-batch-size: 48
max-steps: 400
lr: 2e-3
warmup: 40
max-warmup-share: 0.5
wd: 0.1
beta2: 0.98
grad-clip-norm: 1

log-every: 50
val-every: 200
save-every: 200
keep-checkpoints: 2
report-to: tensorboard
