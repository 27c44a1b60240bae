"""Judge a text-to-audio system: python examples/judge_generated_audio.py REAL GENERATED PROMPT."""

import sys
from pathlib import Path

import open_clap

*folders, prompt = sys.argv[1:]
real, generated = (sorted(Path(folder).iterdir()) for folder in folders)
model = open_clap.load("laion/clap-htsat-fused")

print(f"CLAP score: {open_clap.clap_score(model, generated, prompt).mean():.3f}")
print(f"KAD: {open_clap.kad(model.embed_audio(real), model.embed_audio(generated)):.1f}")
