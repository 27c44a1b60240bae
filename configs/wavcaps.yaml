# WavCaps (Mei et al.) with AudioCaps and Clotho, about 460,000 clips, on 16 GPUs or any other number:
#   sbatch --nodes=2 --gpus-per-node=8 slurm/train.sbatch --config wavcaps
# NOT RUN AT FULL SIZE: it has been checked on miniatures only, and its settings are not tuned.
# Run it beside WavCaps/, with json_files/ and each part's audio anywhere under audio/<part>/, and
# beside the files that the audiocaps and clotho configs name, with their training splits.
train-data:
  - audioset-sl=WavCaps/json_files/AudioSet_SL/as_final.json::audio-root=WavCaps/audio/AudioSet_SL
  - bbc=WavCaps/json_files/BBC_Sound_Effects/bbc_final.json::audio-root=WavCaps/audio/BBC_Sound_Effects
  - freesound=WavCaps/json_files/FreeSound/fsd_final.json::audio-root=WavCaps/audio/FreeSound
  - soundbible=WavCaps/json_files/SoundBible/sb_final.json::audio-root=WavCaps/audio/SoundBible
  - audiocaps=audiocaps/train.csv::audio-root=audiocaps/train
  - clotho=clotho_captions_development.csv::audio-root=development
val-data:
  - audiocaps=audiocaps/test.csv::audio-root=audiocaps/test
  - clotho=clotho_captions_evaluation.csv::audio-root=evaluation
# WavCaps's own lists of its clips that are in the test sets of AudioCaps and Clotho, and in
# UrbanSound8K, ESC-50 and VGGSound.
exclude:
  - WavCaps/json_files/blacklist/blacklist_exclude_test_ac.json
  - WavCaps/json_files/blacklist/blacklist_exclude_ub8k_esc50_vggsound.json
  - audiocaps/test.csv

# The lists cannot undo what this tower has already heard. An AudioSet checkpoint of HTS-AT works too.
pretrained-audio: laion/clap-htsat-fused
tmodel: roberta

global-batch-size: 2048
epochs: 15
lr: 1e-4
wd: 0.05
beta2: 0.98
warmup: 400
max-warmup-share: 0.1
grad-clip-norm: 1
groups:
  audio: {lr: 5e-5}
  text: {lr: 3e-5}
  projections: {lr: 5e-4}
multi-positive: true
ema-decay: 0.998
use-bn-sync: true

audio-cache-gb: 1000
log-every: 20
keep-checkpoints: 3
report-to: tensorboard
