"""How arrays are stored and computed with: on a mesh, in host memory, in stacks of layers and in narrow types."""
