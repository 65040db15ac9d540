"""Running a cached trace fast: executables, and the buffers that they are called on."""
