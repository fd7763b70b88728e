"""Every private name of torch and Python that we rely on. Each host keeps its trainer's."""
