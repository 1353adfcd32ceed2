"""Closed-form analysis of additive value decomposition on a matrix game, which needs no training."""
