# Trains a small audio tower to give the embeddings of --teacher, from audio with no captions. The
# model gets the teacher's text side.
loss: teacher-audio
amodel: small-cnn
audio-width: 128

sample-rate: 32000
clip-seconds: 5
data-filling: repeatpad
fft-samples: 1024
hop-samples: 640
fmax: 14000

# The teacher hears each view once, and its outputs are stored.
cache-frozen: true
min-views: 6000
mixup: true
speed-factor: [0.85, 1.15]
gain-db: 8
noise-snr-db: [15, 45]
noise-chance: 0.3
# These are for the student alone.
time-masks: 1
mel-masks: 1

global-batch-size: 32
epochs: 15
optimizer: muon
lr: 5e-3
warmup: 50
max-warmup-share: 0.5
wd: 0.1
beta2: 0.98
grad-clip-norm: 1

log-every: 100
val-frequency: 3
save-frequency: 3
keep-checkpoints: 2
report-to: tensorboard
