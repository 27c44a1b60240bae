# A from-scratch model for a laptop and a few thousand clips. It has no dropout or batch norm,
# so a run is the same on any number of processes.
amodel: spectrogram-transformer
audio-width: 128
audio-depth: 3
audio-heads: 4
tmodel: text-transformer
text-width: 128
text-depth: 2
text-heads: 4
text-max-length: 256
embed-dim: 128

sample-rate: 16000
clip-seconds: 5
fft-samples: 512
hop-samples: 160
fmax: 8000
# Few clips are soon learnt by heart, so more of each is hidden than in LAION's recipe.
time-masks: 4
mel-mask-bands: 12

global-batch-size: 32
max-steps: 800
lr: 1e-3
warmup: 60
max-warmup-share: 0.5
wd: 0.1
beta2: 0.98
grad-clip-norm: 1

log-every: 20
val-every: 200
save-every: 100
keep-checkpoints: 3
report-to: tensorboard
