# Adapts published weights to your own clips. The architecture and the front end come with the
# weights; --pretrained names others.
pretrained: laion/clap-htsat-fused

batch-size: 32
epochs: 10
# Low, so that what the model already knows survives.
lr: 1e-5
warmup: 20
max-warmup-share: 0.5
wd: 0.01
beta2: 0.98
grad-clip-norm: 1

# The scores to beat.
val-at-start: true
log-every: 10
keep-checkpoints: 2
report-to: tensorboard
