"""Arrays as they lie and as they are computed with: on a mesh, in host memory, in stacks and in few bytes."""
