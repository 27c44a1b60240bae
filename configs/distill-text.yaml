# Teaches a text encoder to give the embeddings of --teacher, from sentences with no audio. The
# model gets the teacher's audio side. A multilingual encoder then knows other languages too.
loss: teacher-text
tmodel: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
# An English prompt around a label in another language would confuse the encoder.
prompt: "{}"

# Only the projection learns, so the encoder's languages stay aligned. Both encoders run once.
freeze-text: true
cache-frozen: true

global-batch-size: 128
epochs: 15
min-steps: 1000
lr: 2e-3
warmup: 50
max-warmup-share: 0.5
wd: 0.1
beta2: 0.98
grad-clip-norm: 1

log-every: 200
val-frequency: 5
save-frequency: 5
keep-checkpoints: 2
report-to: tensorboard
