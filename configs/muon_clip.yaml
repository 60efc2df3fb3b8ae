# Muon with QK-clip (Kimi Team 2025). The clip is a hook that reads this limit on the attention logits.
# The `text` tasks have one, and docs/steering.md shows how to write your own.
extends: pretrain

stacks: [{match: blocks, optional: true}]
inputs: {qk_clip: 5}   # for the tiny `text` model, whose logits would reach 10; the paper's model has 100
