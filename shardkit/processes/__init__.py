"""Child processes, the memory that they share, and waiting for them. None of it knows of images."""
