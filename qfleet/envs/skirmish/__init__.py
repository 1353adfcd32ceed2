"""A built-in battle simulator with SMACv2's observation, state and action layouts.

It is a proxy benchmark: its win rates are not comparable with StarCraft II's.
"""
