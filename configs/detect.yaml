# Gives published weights a frame head, which says when a sound happens. Train it on scenes:SOURCE
# or on a table of events. Only the head learns, so every clip keeps its embedding.
pretrained: laion/clap-htsat-fused
loss: frames
freeze-audio: true
freeze-text: true
freeze-projections: true
# The head must hear the tower as it will be in use.
drop-path: 0
time-masks: 0
mel-masks: 0

global-batch-size: 16
max-steps: 250
lr: 5e-3
warmup: 25
max-warmup-share: 0.5
wd: 0.01
grad-clip-norm: 1

log-every: 10
val-every: 125
save-every: 125
keep-checkpoints: 1
report-to: tensorboard
