# Trains the upper layers alone, with layer-wise decay. It fits a model whose `blocks` are scanned, or unrolled.
extends: finetune
vars: {frozen: '(stem|embed|position|blocks/0)/.*'}   # blocks/[0-7] would freeze eight layers

stacks: [{match: blocks, optional: true}]
