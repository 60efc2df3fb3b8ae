"""Where arrays lie: on the mesh, and in device or host memory."""
