# LAION-CLAP's recipe without feature fusion: 96 pairs on each of 24 GPUs, 10 s clips at 48 kHz.
# Add --enable-fusion for the fused one. The published runs start HTS-AT from AudioSet weights,
# which --pretrained-audio takes; without it, HTS-AT starts from scratch.
amodel: HTSAT-tiny
tmodel: roberta
data-filling: repeatpad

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
