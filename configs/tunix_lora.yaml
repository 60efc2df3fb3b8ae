# LoRA in Tunix, whose optimizer sees only qwix's adapters. Tunix accumulates by itself, so `total_steps` is `max_steps`.
extends: lora

averages:
  ema: {decay: {name: ema_warmup, decay: 0.99}}
