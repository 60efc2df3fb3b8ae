# Muon for a run with QK-clip (Kimi Team 2025). The clip itself is an `after_update` hook: see docs/steering.md.
extends: pretrain

stacks: [{match: blocks, optional: true}]
