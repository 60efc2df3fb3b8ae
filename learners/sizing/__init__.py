"""`fit`: what a step costs on an accelerator, as its compiler counts it without a device."""
