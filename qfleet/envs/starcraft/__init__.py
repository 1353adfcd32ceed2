"""The adapters for StarCraft II, through the SMACv2 and SMAC clients."""
