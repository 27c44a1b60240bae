# htsat-tiny-roberta's recipe, with a patch transformer of HTSAT-tiny's size in its place. It
# computes no padding, and sees half of each clip until the last tenth of the run.
amodel: patch-transformer
audio-width: 512
audio-depth: 9
audio-heads: 8
tmodel: roberta
drop-tokens: 0.5

batch-size: 96
epochs: 45
optimizer: adam
lr: 1e-4
wd: 0
warmup: 3200
max-warmup-share: 0.1
seed: 3407

# A million clips of 10 s, if half of the disk's free space is as much.
audio-cache-gb: 1000
keep-checkpoints: 3
report-to: tensorboard
