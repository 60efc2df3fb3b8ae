"""`learners.train`: the training loop, with its data, its log and its checkpoints."""
