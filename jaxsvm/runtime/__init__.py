"""Arrays, row containers, devices, memory and threads. Nothing here is specific to SVMs."""
