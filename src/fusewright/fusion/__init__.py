"""Cut a graph into segments that a device accepts, and describe each as a device-neutral kernel."""
