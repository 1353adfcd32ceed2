"""Encoders and decoders for data that is stored or sent: episodes, weights and checkpoints."""
