# Adapts published weights to your own clips. The architecture and the front end come with the
# weights; --pretrained names others.
pretrained: laion/clap-htsat-fused

# So that the model keeps what it knew.
freeze-text-side: true
frozen-dropout: false
anchor: 2
general-negatives: 0.15
# The text side cannot learn that a label means its captions, so the clips learn both.
label-captions: true

# In so short a run, these would cost much of what there is to learn.
time-masks: 0
mel-masks: 0
drop-path: 0

batch-size: 16
epochs: 5
# The anchor needs these to undo what the first steps forget.
min-steps: 400
# The anchor holds just the projection, so the tower's rate is low, and halves with each layer down.
# The first eight layers would hardly move, and would take most of the memory.
freeze-audio-layers: 8
lr: 1e-5
groups:
  # Until the projection fits, the tower's quickest gain is to make all the new clips alike.
  audio: {layer-decay: 0.5, warmup: 200, max-warmup-share: 0.5}
  projections: {lr: 3e-3}
  scales: {lr: 3e-3}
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
