"""Operating-system services: storage, processes, signals, resource limits, imports and JIT compilation."""
