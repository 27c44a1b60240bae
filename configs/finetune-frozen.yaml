# The quickest way to adapt published weights: both towers run once over your clips, and only the
# projections learn. `finetune` trains everything, which takes far longer and can get further.
pretrained: laion/clap-htsat-fused
freeze-audio: true
freeze-text: true
cache-frozen: true
# A clip of over 10 s keeps one set of crops.
cache-views: 1
time-masks: 0
mel-masks: 0

batch-size: 32
epochs: 60
lr: 1e-3
warmup: 20
max-warmup-share: 0.5
wd: 0.01
beta2: 0.98
grad-clip-norm: 1

# The scores to beat.
val-at-start: true
val-frequency: 20
save-frequency: 20
log-every: 200
keep-checkpoints: 2
report-to: tensorboard
