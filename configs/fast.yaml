# `small`'s scale, with what reached a good score soonest in benchmarks/time_to_quality.py.
# docs/performance.md has the table.
amodel: patch-transformer
audio-width: 128
audio-depth: 3
audio-heads: 4
tmodel: text-transformer
text-width: 128
text-depth: 1
text-heads: 4
text-max-length: 256
embed-dim: 128

sample-rate: 16000
clip-seconds: 5
fft-samples: 512
hop-samples: 160
fmax: 8000
time-masks: 0
mel-masks: 0

global-batch-size: 32
max-steps: 300
optimizer: muon
lr: 3e-3
warmup: 20
max-warmup-share: 0.5
wd: 0.1
beta2: 0.98
grad-clip-norm: 1

log-every: 20
val-every: 100
save-every: 100
keep-checkpoints: 3
report-to: tensorboard
