# Adapts published weights to your own clips. The architecture and the front end come with the
# weights; --pretrained names others.
pretrained: laion/clap-htsat-fused

# So that the model keeps what it knew.
freeze-text-side: true
frozen-dropout: false
anchor: 10
general-negatives: 0.2

batch-size: 32
epochs: 10
# The tower's rate is low, as the anchor holds just the projection.
lr: 1e-5
groups:
  projections: {lr: 1e-3}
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
