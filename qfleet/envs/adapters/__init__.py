"""Adapters for custom environments that implement the PettingZoo, RLlib, PyMARL or qfleet interface."""
