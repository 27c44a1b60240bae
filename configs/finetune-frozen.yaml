# The quickest way to adapt published weights: both towers run once over your clips, and only the
# audio projection learns. `finetune` trains the audio tower too, which takes far longer.
pretrained: laion/clap-htsat-fused
freeze-audio: true
freeze-text: true
cache-frozen: true
# A clip of over 10 s keeps one set of crops.
cache-views: 1
time-masks: 0
mel-masks: 0

# So that the model keeps what it knew.
freeze-text-side: true
anchor: 2
general-negatives: 0.15
# The text side cannot learn that a label means its captions, so the clips learn both.
label-captions: true

batch-size: 32
epochs: 40
min-steps: 600
lr: 2e-3
warmup: 20
max-warmup-share: 0.5
wd: 0.01
beta2: 0.98
grad-clip-norm: 1

# The scores to beat.
val-at-start: true
val-every: 600
save-every: 600
log-every: 200
keep-checkpoints: 2
report-to: tensorboard
