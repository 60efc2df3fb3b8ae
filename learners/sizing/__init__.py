"""Implements `fit`, which asks an accelerator's compiler what a step costs, without having the accelerator."""
