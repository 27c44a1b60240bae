# VGGSound (Chen et al.): 309 classes. For zero_shot and linear_probe.
# Run it beside vggsound/, with vggsound.csv from robots.ox.ac.uk/~vgg/data/vggsound and the cut
# clips, as audio or video, anywhere under it.
train-data: train=vggsound/vggsound.csv::where=split=train
val-data: vggsound=vggsound/vggsound.csv::where=split=test
columns: youtube_id,start_seconds,label,split
prompt: This is a sound of {}.

lp-freeze: true
lp-loss: ce
lp-metrics: acc,map
max-steps: 20000
